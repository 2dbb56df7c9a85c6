"""What the teacher and the joint model read of a story, and its tokens."""

import copy
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ceg_jax.batching.ragged import Ragged, numbered
from ceg_jax.batching.tokens import ByteTokenizer
from ceg_jax.ceg.config import ModelConfig
from ceg_jax.ceg.knowledge import KnowledgeRow
from ceg_jax.ceg.relations import events_for, names_of
from ceg_jax.data.records import SENTENCE_SLOT, Relation, Story, sentence_in_prompt
from ceg_jax.decoding.writer import filler
from ceg_jax.errors import Overlong, UserError
from ceg_jax.storage import Place

BOS, PAD, EOS = 0, 1, 2
# The release decodes with transformers 4, which closes these gaps.
_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")
_AROUND_A_SENTENCE = re.compile(rf"([^<]*) {SENTENCE_SLOT}((?: [^\s<][^<]*)?)")
CHUNK = 1024  # examples tokenised at once; bounds the memory held as Python objects
START, END = (EOS, BOS), (EOS,)


class BartTokenizer(ByteTokenizer):
    START, PAD, END = "<s>", "<pad>", "</s>"
    SPECIAL_TOKENS = (START, PAD, END, "<unk>", "<mask>")

    release_tokens = False  # whether a context lacks its <s>, and decoded text is cleaned up, as in the release

    def with_release_tokens(self, release_tokens: bool) -> Self:
        changed = copy.copy(self)
        changed.release_tokens = release_tokens
        return changed

    @classmethod
    def load(cls, folder: Place, *, as_trained: bool = False) -> Self:
        tokenizer = super().load(folder, as_trained=as_trained)
        if (tokenizer.start, tokenizer.pad, tokenizer.end) != (BOS, PAD, EOS):
            raise UserError(f"The tokenizer in {folder} is not BART's: <s>, <pad> and </s> must be 0, 1 and 2.")
        return tokenizer

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        if not self.release_tokens:
            return super().decode(sequences)
        texts = self._backend.decode_batch(sequences, skip_special_tokens=True)
        return [_LOOSE_SPACE.sub("", text.replace(" ' ", "'")).strip() for text in texts]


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


@dataclass(frozen=True)
class Examples:
    contexts: Ragged  # <s> s1 </s> s2 </s> ...
    endings: Ragged  # </s> <s> ending </s>, or empty
    events: Ragged  # </s> <s> prompt event </s>, of all examples; one still to be written ends with its prompt
    prompt_lengths: np.ndarray  # [events], the two start tokens included
    event_counts: np.ndarray  # [examples]

    def __len__(self) -> int:
        return len(self.contexts)

    def with_filler_events(self, lengths: np.ndarray) -> "Examples":
        """Continues each prompt with a stand-in event of the given length."""
        return replace(self, events=Ragged.zipped(self.events, filler(lengths)))

    def save(self, path: Path) -> None:
        ragged = (self.contexts, self.endings, self.events)
        arrays = [array for part in ragged for array in (part.values, part.offsets)]
        np.savez(path, *arrays, self.prompt_lengths, self.event_counts)

    @classmethod
    def load(cls, path: Path) -> "Examples":
        with np.load(path) as stored:
            arrays = list(stored.values())
        return cls(Ragged(*arrays[0:2]), Ragged(*arrays[2:4]), Ragged(*arrays[4:6]), *arrays[6:])


@dataclass(frozen=True)
class Preprocessor:
    """Turns stories into the examples of one model."""

    config: ModelConfig
    tokenizer: BartTokenizer
    relations: tuple[Relation, ...]  # those that the model writes events for
    label_relations: tuple[Relation, ...]  # the order of events that name none
    reads_ending: bool  # whether the encoder gets the ending too, as a teacher's does
    events_per_story: int = 0  # to label or to train on; 0 is all

    def for_generation(self, story: Story) -> Text:
        """Takes the context alone: never the gold ending, and never the labels."""
        return Text.of_story(Story(story.context, origin=story.origin), self.relations)

    def for_labelling(self, story: Story) -> Text:
        """Asks about the context's sentences, while the encoder may read the ending too."""
        text = self.with_drawn_events(Story(story.context, origin=story.origin))
        if story.ending is None or not self.reads_ending:
            return text
        return replace(text, context=(*story.context, story.ending))

    def for_training(self, story: Story) -> Text:
        """Takes the ending, and the labelled events of the model's relations."""
        if story.ending is None and self.config.writes_endings:
            raise UserError(f"{story.origin} has no ending.")
        if self.relations:
            story = replace(story, events=self.labels_of(story), relations=None)
        text = self.with_drawn_events(story)
        return text if self.config.writes_endings else replace(self.for_labelling(story), questions=text.questions)

    def for_knowledge(self, row: KnowledgeRow) -> Text:
        by_name, sentence = {relation.name: relation for relation in self.relations}, row.story[row.sentence]
        questions = [Question(sentence, by_name[statement.relation], statement.event) for statement in row.statements]
        return Text(row.story, questions, None, row.origin)

    def labels_of(self, story: Story) -> tuple[str | None, ...]:
        """Returns the story's events for the model's relations, in the model's order."""
        if story.events is None:
            raise UserError(f"{story.origin} has no events, and the loss needs them.")
        events = events_for(story, names_of(self.relations), names_of(self.label_relations))
        if None in itertools.compress(events, self.drawn(story)):
            raise UserError(
                f"{story.origin} has an event that is null, and the loss needs them all. If a run labelled only some, "
                "set data.max_labelled_stories and data.max_events_per_story no higher than it did."
            )
        return events

    def drawn(self, story: Story) -> list[bool]:
        """Tells for each of a story's events whether it is among its `events_per_story`.

        The draw is a hash of the story, so labelling and training agree on it, whatever their seeds and relation types.
        """
        if not self.events_per_story:
            return [True] * (len(story.context) * len(self.relations))
        sentences, context = range(len(story.context)), " ".join(story.context)
        places = list(itertools.product(sentences, names_of(self.label_relations)))
        places.sort(key=lambda place: hashlib.sha256(f"{place[0]} {place[1]} {context}".encode()).digest())
        chosen = set(places[: self.events_per_story])
        return [place in chosen for place in itertools.product(sentences, names_of(self.relations))]

    def with_drawn_events(self, story: Story) -> Text:
        text = Text.of_story(story, self.relations)
        return replace(text, questions=list(itertools.compress(text.questions, self.drawn(story))))

    def tokenise(self, texts: Iterable[Text]) -> Examples:
        bart = self.config.bart
        return tokenise(texts, self.tokenizer, bart.max_position_embeddings, vocab_size=bart.vocab_size)

    def may_not_fit(self, stories: Iterable[Story]) -> Iterator[Story]:
        """Leaves out the stories whose bytes show that they and their prompts fit, so that few need tokenising."""
        bart, tokenizer = self.config.bart, self.tokenizer
        if not tokenizer.has_a_byte_in_each_token or tokenizer.largest_id >= bart.vocab_size:
            yield from stories
            return
        prompt = max((len(relation.prompt.encode()) for relation in self.relations), default=0)
        for story in stories:
            # Each sentence may gain a space and an end token, and a sequence two start tokens.
            whole = sum(len(text.encode(errors="replace")) + 2 for text in (*story.context, story.ending or ""))
            if whole + prompt + len(START) > bart.max_position_embeddings:
                yield story

    def check_fit(self, texts: Iterable[Text]) -> None:
        """Refuses what overruns the position table or the embedding now, not hours into a run."""
        remaining = iter(texts)
        while chunk := list(itertools.islice(remaining, CHUNK)):
            self.tokenise(chunk)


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
    prompts = _prompt_tokens(questions, tokenizer)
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


def _prompt_tokens(questions: Sequence[Question], tokenizer: BartTokenizer) -> Ragged:
    """Where no token can span a sentence's edges, each sentence and each relation's wording is tokenised only once."""
    prompts, of_prompt = numbered([question.relation.prompt for question in questions])
    sentences, of_sentence = numbered([question.sentence for question in questions])
    wordings = [found for prompt in prompts if (found := _AROUND_A_SENTENCE.fullmatch(prompt))]
    sentences = [sentence_in_prompt(sentence) for sentence in sentences]
    if not (tokenizer.splits_at_words and len(wordings) == len(prompts) and all(sentences)):
        return tokenizer.encode_flat(q.relation.prompt_for(q.sentence, tokenizer.added) for q in questions)
    parts = tokenizer.encode_flat(
        [*(part for found in wordings for part in found.groups()), *(" " + s for s in sentences)]
    )
    order = np.column_stack([2 * of_prompt, 2 * len(prompts) + of_sentence, 2 * of_prompt + 1])
    return parts.take(order.ravel()).joined(np.full(len(order), 3))


def _check_lengths(examples: Examples, texts: Sequence[Text], max_positions: int) -> None:
    for what, sequences, owners in _sequences(examples):
        lengths = sequences.lengths()
        for index in np.flatnonzero(lengths > max_positions):
            raise Overlong(
                f"{texts[owners[index]].origin}: {what} has {lengths[index]} tokens, and this BART has "
                f"{max_positions} positions. Shorten it or leave it out."
            )


def _check_ids(examples: Examples, texts: Sequence[Text], tokenizer: BartTokenizer, vocab_size: int) -> None:
    """Checks only the ids in use: some BARTs lack a row for <mask>. JAX would clip such an id, or give NaN."""
    for what, sequences, owners in _sequences(examples):
        for place in np.flatnonzero(sequences.values >= vocab_size):
            id, index = int(sequences.values[place]), np.searchsorted(sequences.offsets, place, side="right") - 1
            raise UserError(
                f"The model's embedding has {vocab_size:,} rows, and none for the token {tokenizer.token(id)!r} "
                f"(id {id}), which its tokenizer finds in {what} at {texts[owners[index]].origin}. After adding "
                "tokens to a tokenizer, call resize_token_embeddings on its BART and save both."
            )


def _sequences(examples: Examples) -> Iterator[tuple[str, Ragged, np.ndarray]]:
    """Yields each kind of sequence, with the example that each one belongs to."""
    each = np.arange(len(examples))
    yield "the story", examples.contexts, each
    yield "the ending", examples.endings, each
    yield "an event with its prompt", examples.events, each.repeat(examples.event_counts)
