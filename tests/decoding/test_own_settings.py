"""A saved model decodes as its run did, unless it is told otherwise."""

import json
import shutil
from pathlib import Path

import jax
import pytest

from ceg_jax import Story, UserError, load_model
from tests import tiny

V1 = Path(__file__).parents[1] / "formats" / "v1"
ANN = "Ann baked bread. It burned."


@pytest.fixture
def model_with(trained, tmp_path):
    """A copy of a model, as if its run had had these keys."""

    def copy(settings, part="model"):
        folder = shutil.copytree(trained / part, tmp_path / "copy")
        stored = json.loads((folder / "model.json").read_text())
        stored["training"]["settings"] |= settings
        (folder / "model.json").write_text(json.dumps(stored))
        return folder

    return copy


@pytest.fixture
def evaluate(ceg, world, tmp_path):
    """Returns the settings that the scores record."""

    def run(model, *flags, subfolder=""):
        data, output = f"--data={world.root / 'labelled'}", tmp_path / "scores"
        status, _, log = ceg("evaluate", f"--model={model}", data, f"--output={output}", *flags)
        assert status == 0, log
        return json.loads((output / subfolder / "metrics.json").read_text())["settings"]

    return run


def test_both_commands_and_python_decode_as_the_run_did(ceg, model_with, evaluate, tmp_path):
    folder = model_with({"decode.max_new_tokens": 2, "model.precision": "highest"})
    used = evaluate(folder)
    assert (used["decode"]["max_new_tokens"], used["precision"], used["events"]) == (2, "highest", "generated")
    assert tiny.read_lines(tmp_path / "scores" / "predictions.jsonl")[0]["ending"] == "She opened"
    assert ceg("generate", f"--model={folder}", f"--story={ANN}")[1].strip().endswith("Ending: She opened")
    assert load_model(folder).generate(ANN)[0].ending == "She opened"
    assert load_model(folder).generate(ANN, max_new_tokens=12)[0].ending == "She opened a window."


def test_changed_weights_are_saved_with_the_decoding_settings(model_with, tmp_path):
    model = load_model(model_with({"decode.max_new_tokens": 2, "model.precision": "highest"}))
    model.params = jax.tree.map(lambda array: array + 0, model.params)
    model.save(tmp_path / "tuned")
    assert json.loads((tmp_path / "tuned" / "model.json").read_text())["training"] is None
    assert load_model(tmp_path / "tuned").generate(ANN)[0].ending == "She opened"


def test_beams_replace_a_models_own_sampling(model_with, evaluate):
    folder = model_with({"decode.samples": 4, "decode.temperature": 3.0})
    for used in (evaluate(folder, "--beams=2"), evaluate(folder, "--also=beams=2", subfolder="beams_2")):
        assert (used["decode"]["beams"], used["decode"]["samples"]) == (2, 0)
    assert [len(load_model(folder).generate(ANN, **flags)[0].samples) for flags in ({}, {"beams": 1})] == [4, 0]


def test_samples_replace_a_models_own_beams(model_with):
    model = load_model(model_with({"decode.beams": 2}))
    assert len(model.generate(ANN, samples=4, temperature=3.0)[0].samples) == 4
    with pytest.raises(UserError, match="not both"):
        model.generate(ANN, samples=4, beams=2)


def test_the_releases_positions_can_be_turned_off_and_go_with_given_events(model_with, evaluate):
    folder = model_with({"decode.release_positions": True})
    assert evaluate(folder, "--events=given")["decode"]["release_positions"]
    assert not evaluate(folder, "--no-release_positions")["decode"]["release_positions"]
    story = Story(tiny.STORIES[0].context, events=("gum", *[None] * 5))
    [own], [edited] = (load_model(folder).generate(each) for each in (ANN, story))
    assert edited.events == ("gum", *own.events[1:])


def test_a_model_of_an_earlier_format_takes_its_runs_settings_while_it_lies_in_the_run(ceg, tmp_path):
    for folder, tokens in ((V1 / "run" / "model", 4), (shutil.copytree(V1 / "run" / "model", tmp_path / "model"), 50)):
        assert ceg("generate", f"--model={folder}", f"--story={ANN}", f"--output={tmp_path / 'out'}")[0] == 0
        used = json.loads((tmp_path / "out" / "generation.json").read_text())["settings"]
        assert used["decode"]["max_new_tokens"] == tokens


@pytest.mark.parametrize("settings", [{"decode.beams": "many"}, {"model.dtype": "float8"}])
def test_a_damaged_record_is_named(model_with, settings):
    with pytest.raises(UserError, match="copy has a damaged record"):
        load_model(model_with(settings))


@pytest.mark.parametrize("flag", ["--temperature=0.7", "--also=top_p=0.5", "--also=length_penalty=2"])
def test_a_setting_that_would_change_nothing_is_refused(ceg, world, trained, tmp_path, flag):
    flags = [f"--model={trained / 'model'}", f"--data={world.root / 'stories'}", f"--output={tmp_path}"]
    status, _, log = ceg("evaluate", *flags, flag)
    assert status == 2 and "would change nothing" in log


@pytest.mark.parametrize(
    ("flags", "named"), [([], "samples=2, temperature=0.5"), (["--samples=0"], "the paper's settings")]
)
def test_the_log_names_only_the_settings_that_are_read(ceg, model_with, flags, named):
    model = model_with({"decode.samples": 2, "decode.temperature": 0.5, "decode.max_new_tokens": 50})
    log = ceg("generate", f"--model={model}", "--story=Ann baked bread.", *flags)[2]
    assert f"Decoding in float32 with {named}." in log
