import itertools

import jax
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workload import synthetic
from ceg_jax import UserError
from ceg_jax.batching.batches import Batches, Division
from ceg_jax.batching.packing import NOTHING, Segments, fill_rows
from ceg_jax.batching.prefixes import pack_prefixes
from ceg_jax.batching.ragged import Ragged, offsets_of
from ceg_jax.ceg.batch import EventPacker
from ceg_jax.ceg.examples import BartTokenizer, Examples, Question, Text, tokenise
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.data.records import Relation
from tests import tiny

TOKENIZER = tiny.tokenizer()


@given(st.lists(st.integers(1, 96), max_size=200))
def test_rows_hold_every_sequence_whole_and_apart(lengths):
    spans = sorted(zip(fill_rows(lengths, 96), lengths, strict=True))
    assert all(start % 96 + length <= 96 for start, length in spans)
    assert all(start + length <= following for (start, length), (following, _) in itertools.pairwise(spans))


@given(
    st.lists(
        st.lists(st.tuples(st.integers(3, 90), st.integers(1, 60)), min_size=1, max_size=6), min_size=1, max_size=9
    ),
    st.integers(1, 8),
    st.integers(0, 3),
)
def test_a_batch_unpacks_to_its_stories_however_it_is_divided(stories, devices, micro_batch_size):
    fresh = itertools.count(10)

    def words(count):
        return [next(fresh) for _ in range(count)]

    contexts, endings = [words(5) for _ in stories], [[*words(3), 2] for _ in stories]
    events = [[([*words(prompt + event), 2], prompt) for prompt, event in story] for story in stories]
    flat = list(itertools.chain(*events))
    examples = Examples(
        Ragged.of(contexts),
        Ragged.of(endings),
        Ragged.of([tokens for tokens, _ in flat]),
        np.array([prompt for _, prompt in flat]),
        np.array(list(map(len, stories))),
    )
    batch = EventPacker(examples, Division.of(len(stories), devices, micro_batch_size)).batch(np.arange(len(stories)))

    found = {}
    for pack in range(len(batch.context.ids)):
        ids, layout = jax.tree.map(
            lambda array, pack=pack: array[pack].ravel(), (batch.events.ids, batch.events.layout)
        )
        labels = dict(
            zip(
                *(a[pack][batch.event_labels.targets[pack] != NOTHING] for a in vars(batch.event_labels).values()),
                strict=True,
            )
        )
        for sequence in set(layout.segment_ids) - {NOTHING}:
            slots = np.flatnonzero(layout.segment_ids == sequence)
            assert layout.positions[slots].tolist() == list(range(len(slots)))
            context = batch.context.ids[pack][batch.context.layout.stories[pack] == layout.stories[slots[0]]]
            found[tuple(ids[slots])] = (context.tolist(), [labels.get(slot) for slot in slots])
    assert found == {
        tuple(tokens): (context, [None] * (prompt - 1) + tokens[prompt:] + [2])
        for context, story in zip(contexts, events, strict=True)
        for tokens, prompt in story
    }


@given(
    st.text(" ab.'\"é!1\t😀", min_size=1, max_size=20),
    st.sampled_from(
        [r.prompt for r in PAPER_RELATIONS]
        + [
            "<sentence>",
            " <sentence>",
            "a <sentence>  b",
            "a <sentence> <sentence>",
            "a  <sentence> b ",
            "why (<sentence>)? so",
            "a  <sentence>'s  b",
        ]
    ),
)
def test_an_events_sequence_has_the_tokens_of_its_whole_prompt(sentence, prompt):
    relation = Relation("name", "type", prompt)
    text = Text(["Hello."], [Question(sentence + "x.", relation, "an event")], None, "here")
    whole, event = TOKENIZER.encode([relation.prompt_for(sentence + "x."), " an event"])
    assert tokenise([text], TOKENIZER, 1024).events[0].tolist() == [2, 0, *whole, *event, 2]


@pytest.mark.parametrize(("added", "strips"), [([], False), (["a b"], False), (["b"], False), ([], True)])
def test_tokenising_word_by_word_gives_the_tokens_of_the_whole_text(added, strips):
    texts = ["".join(letters) for size in range(6) for letters in itertools.product("ab '\t\xa0", repeat=size)]
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, 2000, 1, False)  # so that it has tokens for runs of spaces too
    backend.add_tokens(added)
    if strips:
        backend.normalizer = tokenizers.normalizers.Strip()
    tokenizer = BartTokenizer(tokenizers.Tokenizer.from_str(backend.to_str()))
    flat = tokenizer.encode_flat(texts)
    assert [flat[index].tolist() for index in range(len(flat))] == tokenizer.encode(texts)


def test_special_tokens_in_a_story_stay_text():
    text = "NA </s> <pad> {null} 😀"
    [tokens] = TOKENIZER.encode([text])
    assert not {0, 1, 2} & set(tokens)
    assert TOKENIZER.decode([tokens]) == [text]


def test_a_story_that_overruns_the_position_table_is_named():
    with pytest.raises(UserError, match=r"row 7: the story has \d+ tokens, and this BART has 64 positions"):
        tokenise([Text(["zq " * 60], [], None, "row 7")], TOKENIZER, 64)


def test_an_epoch_holds_each_story_once_and_depends_only_on_the_seed():
    def order(seed):
        batches = Batches(EventPacker(synthetic(10, 100), Division.of(4)), batch_size=4, epochs=2, seed=seed)
        return [story for step in range(1, batches.steps + 1) for story in batches.stories(step)]

    assert sorted(order(1)[:10]) == sorted(order(1)[10:]) == list(range(10))
    assert order(1) == order(1) != order(2)
    assert order(1)[:10] != order(1)[10:]


@pytest.mark.parametrize("batch_size", [4, 64, 512])
def test_a_run_has_at_most_four_shapes_and_little_padding(batch_size):
    batches = Batches(
        EventPacker(synthetic(1024, 100), Division.of(batch_size)), batch_size=batch_size, epochs=2, seed=0
    )
    built = [batches[step] for step in range(1, batches.steps + 1)]
    assert len({tuple(array.shape for array in jax.tree.leaves(batch)) for batch in built}) <= 4
    padding = sum((batch.events.layout.stories == NOTHING).sum() for batch in built)
    assert padding / sum(batch.events.ids.size for batch in built) <= 0.15


def test_dealing_evens_out_packs_that_back_and_forth_leaves_uneven():
    sizes = [9, 8, 7, 6, 5, 1]  # back and forth gives 9 + 6 + 5 and 8 + 7 + 1
    contexts = Ragged.of([[5] * size for size in sizes])
    examples = Examples(contexts, contexts, Ragged.of([]), np.zeros(0, int), np.zeros(6, int))
    [table] = EventPacker(examples, Division(1, 1, 2, 3)).deal(np.arange(6)[None])
    assert sorted(table.ravel()) == list(range(6)) and sorted(np.take(sizes, table).sum(axis=1)) == [17, 19]


@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=9), min_size=4, max_size=4
    ),
    st.sampled_from([6, 9, 256]),
)
def test_a_token_with_a_shared_prefix_sees_just_its_own_sequence(stories, row_length):
    counts, sequences = np.array(list(map(len, stories))), list(itertools.chain(*stories))
    segments = Segments.of_stories(np.array([[0, 1], [2, 3]])).expand(offsets_of(counts), counts)
    trees, slots = pack_prefixes(segments, Ragged.of(sequences), 2, row_length, lambda rows: rows + 1)
    for sequence, pack, story, own in zip(sequences, segments.packs, segments.stories, slots, strict=True):
        for length, slot in enumerate(own[: len(sequence)], 1):
            row, column = divmod(slot, row_length)
            seen = pack, row, np.flatnonzero(trees.last_reader[pack, row, : column + 1] >= column)
            assert trees.ids[seen].tolist() == sequence[:length] and set(trees.stories[seen]) == {story}
            assert trees.positions[seen].tolist() == list(range(length))
    if row_length == 256:  # all fit in one row, so no prefix is there twice
        prefixes = {
            (n, *each[: end + 1]) for n, story in enumerate(stories) for each in story for end in range(len(each))
        }
        assert (trees.stories != NOTHING).sum() == len(prefixes)
