"""Which folders of `seed-N` are averaged."""

import shutil
from pathlib import Path

import pytest

from ceg_jax.data.fingerprints import fingerprint
from tests import tiny

ENDINGS = {1: "It came back home", 2: "Nobody saw the moon"}
WORDS = {"model.family": "seq2seq", "model.word_vectors": "glove.txt"}


@pytest.fixture
def write_seeds(write_run):
    """Two runs, of which the second has the changes."""

    def write(settings=None, data=None, version=3, both=None):
        for seed, ending in ENDINGS.items():
            record = {
                "format_version": 3,
                "settings": {"seed": seed, "data.stories": "stories", "joint.epochs": 8} | (both or {}),
                "data": {"data.stories": "abc", "data.knowledge": fingerprint([])},
            }
            if seed == 2:
                record["format_version"] = version
                record["settings"] |= settings or {}
                record["data"] |= data or {}
            write_run(f"system/seed-{seed}", [ending], record=record)

    return write


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": {"data.stories": "xyz"}}, "differ in the contents of data.stories,"),
        ({"settings": {"joint.epochs": 2}}, "differ in joint.epochs,"),
        ({"settings": {"model.family": "gpt2"}}, "differ in model.family,"),
        ({"settings": {"endings.epochs": 1}}, "differ in endings.epochs,"),
        ({"settings": {"model.word_vectors": "other.txt"}, "both": WORDS}, "differ in model.word_vectors,"),
        ({"version": 2}, "differ in model.release_tokens,"),
        ({"settings": {"seed": 1}}, "same seed"),
    ],
)
def test_unlike_runs_and_copies_are_not_averaged(ceg, write_seeds, changes, cause):
    write_seeds(**changes)
    assert cause in ceg("compare", "system", status=2).err
    assert cause in ceg("report", "system", "--output=page.html", status=2).err


@pytest.mark.parametrize(
    "changes",
    [
        {"settings": {"data.stories": "moved/stories", "data.max_train_stories": 10**6}},
        {"settings": {"mesh.fsdp": 2, "joint.keep_checkpoint": False, "model.remat": True}},
        {"settings": {"decode.top_p": 0.5, "teacher.epochs": 3, "endings.batch_size": 2}},
        {"settings": {"model.word_vectors": "./glove.txt"}, "both": WORDS, "version": 2},
    ],
)
def test_what_changes_no_result_keeps_seeds_together(ceg, write_seeds, changes):
    write_seeds(**changes)
    assert "mean of 2 seeds" in ceg("compare", "system").out


def test_an_extended_run_is_no_seed_of_one_that_was_not(ceg, write_seeds):
    write_seeds()
    tiny.write_lines(Path("system/seed-2/joint/extends.json"), [[{"steps": 4, "log": "a", "settings": {}}]])
    assert "the runs that they extend" in ceg("compare", "system", status=2).err


def test_evaluations_are_seeds_only_if_their_models_and_decoding_are_alike(ceg, write_seeds, write_output):
    write_seeds()
    tiny.write_lines(Path("gpt2/model.json"), [{"family": "gpt2"}])

    def compared(status, **second):
        shutil.rmtree("beams", ignore_errors=True)
        for seed, changes in ((1, {}), (2, second)):
            settings = {"model": f"system/seed-{seed}/model", "decode": {"beams": 4}} | changes
            write_output(f"beams/seed-{seed}", [ENDINGS[seed]], settings=settings)
        return ceg("compare", "beams", status=status)

    assert "mean of 2 seeds" in compared(0).out
    assert "decode.beams" in compared(2, decode={"beams": 2}).err
    assert "--events" in compared(2, events="given").err
    assert "model.family" in compared(2, model="gpt2").err
    assert "same seed" in compared(2, model="system/seed-1/model").err


def test_a_copy_of_another_programs_endings_is_no_second_seed(ceg, write_output):
    shutil.copytree(write_output("theirs/seed-1", [ENDINGS[1]]), "theirs/seed-2")
    assert "very same results" in ceg("compare", "theirs", status=2).err


def test_a_record_of_the_wrong_shape_is_refused(ceg, write_seeds):
    write_seeds()
    Path("system/seed-2/config.json").write_text('{"format_version": 3, "settings": []}')
    assert "config.json is not the record of a run" in ceg("compare", "system", status=2).err
