"""Stories and knowledge as flat arrays of tokens, in the layout that the model is trained on."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ceg_jax.batching.ragged import Ragged
from ceg_jax.data.records import KnowledgeRow, Relation, Story
from ceg_jax.errors import Overlong, UserError
from ceg_jax.families.ceg.tokens import BOS, EOS, BartTokenizer

CHUNK = 1024  # examples tokenised at once; bounds the memory held as Python objects
START, END = (EOS, BOS), (EOS,)


class Question(NamedTuple):
    """One relation, asked of one sentence. Without an event, its sequence ends with the prompt."""

    sentence: str
    relation: Relation
    event: str | None = None


@dataclass(frozen=True, slots=True)
class Text:
    """One example before it is tokenised."""

    context: Sequence[str]
    questions: Sequence[Question]
    ending: str | None
    origin: str

    @classmethod
    def of_story(cls, story: Story, relations: Sequence[Relation]) -> "Text":
        pairs = list(itertools.product(story.context, relations))
        events = story.events if story.events is not None and relations else [None] * len(pairs)
        questions = [Question(*pair, event) for pair, event in zip(pairs, events, strict=True)]
        return cls(story.context, questions, story.ending, story.origin)

    @classmethod
    def of_knowledge(cls, row: KnowledgeRow, relations: Sequence[Relation]) -> "Text":
        by_name = {relation.name: relation for relation in relations}
        sentence = row.story[row.sentence]
        questions = [Question(sentence, by_name[statement.relation], statement.event) for statement in row.statements]
        return cls(row.story, questions, None, row.origin)


@dataclass(frozen=True)
class Examples:
    contexts: Ragged  # <s> s1 </s> s2 </s> ...
    endings: Ragged  # </s> <s> ending </s>, or empty
    events: Ragged  # </s> <s> prompt event </s>, of all examples
    prompt_lengths: np.ndarray  # [events], the two start tokens included
    event_counts: np.ndarray  # [examples]

    def __len__(self) -> int:
        return len(self.contexts)

    def save(self, path: Path) -> None:
        ragged = (self.contexts, self.endings, self.events)
        arrays = [array for part in ragged for array in (part.values, part.offsets)]
        np.savez(path, *arrays, self.prompt_lengths, self.event_counts)

    @classmethod
    def load(cls, path: Path) -> "Examples":
        with np.load(path) as stored:
            arrays = list(stored.values())
        return cls(Ragged(*arrays[0:2]), Ragged(*arrays[2:4]), Ragged(*arrays[4:6]), *arrays[6:])


def tokenise(texts: Iterable[Text], tokenizer: BartTokenizer, max_positions: int, *, vocab_size: int = 0) -> Examples:
    """Tokenises at least one example, refusing any that overruns the position table or an embedding of `vocab_size`."""
    remaining = iter(texts)
    parts = []
    while chunk := list(itertools.islice(remaining, CHUNK)):
        parts.append(_tokenise_chunk(chunk, tokenizer))
        _check_lengths(parts[-1], chunk, max_positions)
        if vocab_size:
            _check_ids(parts[-1], chunk, tokenizer, vocab_size)
    return Examples(
        contexts=Ragged.concatenate([part.contexts for part in parts]),
        endings=Ragged.concatenate([part.endings for part in parts]),
        events=Ragged.concatenate([part.events for part in parts]),
        prompt_lengths=np.concatenate([part.prompt_lengths for part in parts]),
        event_counts=np.concatenate([part.event_counts for part in parts]),
    )


def _tokenise_chunk(texts: Sequence[Text], tokenizer: BartTokenizer) -> Examples:
    sentences = tokenizer.encode_flat(sentence for text in texts for sentence in text.context)
    closed = Ragged.zipped(sentences, Ragged.repeated(END, np.ones(len(sentences), bool)))
    opening = Ragged.repeated((BOS,), np.full(len(texts), not tokenizer.release_tokens))

    endings = tokenizer.encode_flat(text.ending or "" for text in texts)
    has_ending = np.array([text.ending is not None for text in texts])

    questions = [question for text in texts for question in text.questions]
    prompts = tokenizer.encode_flat(q.relation.prompt_for(q.sentence, tokenizer.added) for q in questions)
    events = tokenizer.encode_flat("" if question.event is None else " " + question.event for question in questions)
    has_event = np.array([question.event is not None for question in questions], bool)
    starts = Ragged.repeated(START, np.ones_like(has_event))

    return Examples(
        contexts=Ragged.zipped(opening, closed.joined(np.array([len(text.context) for text in texts]))),
        endings=Ragged.zipped(Ragged.repeated(START, has_ending), endings, Ragged.repeated(END, has_ending)),
        events=Ragged.zipped(starts, prompts, events, Ragged.repeated(END, has_event)),
        prompt_lengths=len(START) + prompts.lengths(),
        event_counts=np.array([len(text.questions) for text in texts]),
    )


def _check_lengths(examples: Examples, texts: Sequence[Text], max_positions: int) -> None:
    for what, sequences, owners in _sequences(examples):
        lengths = sequences.lengths()
        for index in np.flatnonzero(lengths > max_positions):
            raise Overlong(
                f"{texts[owners[index]].origin}: {what} has {lengths[index]} tokens, and this BART has "
                f"{max_positions} positions. Shorten it or leave it out."
            )


def _check_ids(examples: Examples, texts: Sequence[Text], tokenizer: BartTokenizer, vocab_size: int) -> None:
    """Only the ids in use: some BARTs lack a row for <mask>. JAX would clip such an id, or give NaN."""
    for what, sequences, owners in _sequences(examples):
        for place in np.flatnonzero(sequences.values >= vocab_size):
            id, index = int(sequences.values[place]), np.searchsorted(sequences.offsets, place, side="right") - 1
            raise UserError(
                f"The model's embedding has {vocab_size:,} rows, and none for the token {tokenizer.token(id)!r} "
                f"(id {id}), which its tokenizer finds in {what} at {texts[owners[index]].origin}. After adding "
                "tokens to a tokenizer, call resize_token_embeddings on its BART and save both."
            )


def _sequences(examples: Examples) -> Iterator[tuple[str, Ragged, np.ndarray]]:
    """Each kind of sequence, with the example that each one belongs to."""
    each = np.arange(len(examples))
    yield "the story", examples.contexts, each
    yield "the ending", examples.endings, each
    yield "an event with its prompt", examples.events, each.repeat(examples.event_counts)
