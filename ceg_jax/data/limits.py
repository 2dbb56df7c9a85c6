"""The largest input that is read. Each limit is far above real data, so passing one means a wrong file or column."""

from ceg_jax.errors import UserError

MAX_SENTENCE_CHARACTERS = 2_000  # ROCStories' sentences have under 100
MAX_CONTEXT_SENTENCES = 32  # the paper's stories have 4
MAX_EVENT_CHARACTERS = 5_000
MAX_LINE_CHARACTERS = 2_000_000  # a labelled story's line has about 1,500
MAX_FILE_BYTES = 2_000_000_000  # the whole of GLUCOSE takes about a tenth of this
MAX_STREAM_BYTES = 20_000_000_000  # of a graph or word vectors once unpacked, which are never held whole

# A whole story as one piece of text, which is checked before the work of splitting it.
MAX_STORY_CHARACTERS = (MAX_CONTEXT_SENTENCES + 1) * (MAX_SENTENCE_CHARACTERS + 1)


def check_length(text: str, limit: int, what: str, origin: str) -> None:
    if len(text) > limit:
        raise UserError(f"{origin}: {what} has {len(text):,} characters, and the limit is {limit:,}.")


def check_context_size(sentences: int, origin: str) -> None:
    if sentences > MAX_CONTEXT_SENTENCES:
        raise UserError(f"{origin}: the context has {sentences:,} sentences, and the limit is {MAX_CONTEXT_SENTENCES}.")
