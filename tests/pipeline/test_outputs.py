"""An evaluation's folder, on a disk and in a bucket: nothing in it is lost, and a stopped one continues."""

import json
import signal

import pytest

from ceg_jax import storage
from ceg_jax.family import generation
from ceg_jax.pipeline import outputs, scoring
from tests import tiny

ALSO = "samples_4-temperature_3.0"


@pytest.fixture(params=["disk", "bucket"])
def output(request, tmp_path):
    return storage.locate(tmp_path / "scores" if request.param == "disk" else "gs://b/scores")


@pytest.fixture
def evaluate(world, trained):
    return ["evaluate", f"--model={trained / 'model'}", f"--data={world.root / 'stories'}", "--max_new_tokens=12"]


@pytest.fixture
def written(monkeypatch):
    """The predictions that are written. SIGTERM comes with the first of them."""
    predictions, line = [], scoring.prediction_line

    def signalling(prediction):
        if not predictions:
            assert callable(signal.getsignal(signal.SIGTERM)), "SIGTERM would end the process"
            signal.raise_signal(signal.SIGTERM)
        predictions.append(prediction)
        return line(prediction)

    monkeypatch.setattr(scoring, "prediction_line", signalling)
    return predictions


def results(folder):
    return {name: (folder / name).read_text() for name in ("metrics.json", "predictions.jsonl")}


def test_the_same_command_runs_again_and_other_results_are_kept_aside(ceg, evaluate, output):
    for _ in range(2):
        status, _, log = ceg(*evaluate, f"--output={output}")
        assert status == 0 and "other results" not in log
    first = results(output)
    status, _, log = ceg(*evaluate, f"--output={output}", "--max_new_tokens=12", "--split=dev")
    assert status == 0 and f"They are kept in {output / 'replaced-1'}" in log
    assert results(output / "replaced-1") == first
    assert json.loads(results(output)["metrics.json"])["settings"]["split"] == "dev"


def test_scoring_a_file_keeps_each_earlier_result_aside(ceg, output, tmp_path):
    for ending in ("One.", "Two.", "Three."):
        (tmp_path / "endings.txt").write_text(f"{ending}\n")
        flags = [f"--predictions={tmp_path / 'endings.txt'}", "--data=sample", "--limit=1", f"--output={output}"]
        assert ceg("evaluate", *flags)[0] == 0
    folders = (output / "replaced-1", output / "replaced-2", output)
    endings = [tiny.read_lines(folder / "predictions.jsonl")[0]["ending"] for folder in folders]
    assert endings == ["One.", "Two.", "Three."]


def test_two_evaluations_cannot_write_one_folder(ceg, evaluate, tmp_path):
    with outputs.lock(tmp_path):
        status, _, log = ceg(*evaluate, f"--output={tmp_path}")
    assert status == 2 and "Another command is writing" in log and not (tmp_path / "metrics.json").exists()


def test_an_evaluation_continues_after_sigterm_in_each_of_its_ways(ceg, evaluate, output, written, tmp_path):
    command = [*evaluate, "--batch_size=2", "--also=samples=4,temperature=3"]
    status, table, log = ceg(*command, f"--output={output}")
    assert (status, table, len(written)) == (0, "", 2 * 2) and "Run the same command again" in log
    assert not storage.exists(output / "metrics.json")
    assert ceg(*command, f"--output={output}")[0] == 0 and len(written) == 4 * 2
    assert ceg(*command, f"--output={tmp_path / 'unbroken'}")[0] == 0
    assert results(output) == results(tmp_path / "unbroken")
    assert results(output / ALSO) == results(tmp_path / "unbroken" / ALSO)
    assert set(storage.names(output)) - {".lock"} == {"metrics.json", "predictions.jsonl", "likelihoods.jsonl", ALSO}


def test_only_the_same_evaluation_continues_and_it_finds_its_own_folder(ceg, evaluate, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [*evaluate, "--batch_size=2"]
    assert "saved in runs/evaluation-1" in ceg(*command)[2] and len(written) == 2
    assert ceg(*command, "--seed=1", "--output=runs/evaluation-1")[0] == 0 and len(written) == 2 + 4
    assert "are in runs/evaluation-1" in ceg(*command)[2] and len(written) == 2 + 4 + 2


def test_generate_keeps_earlier_predictions_aside(ceg, trained, output):
    for story in ("Cy found a coin.", "Ann baked bread."):
        flags = [f"--story={story}", f"--output={output}", "--max_new_tokens=12"]
        assert ceg("generate", f"--model={trained / 'model'}", *flags)[0] == 0
    stories = [tiny.read_lines(folder / "predictions.jsonl")[0]["story"] for folder in (output / "replaced-1", output)]
    assert stories == [["Cy found a coin."], ["Ann baked bread."]]


def test_generate_continues_after_a_stop(ceg, trained, output, tmp_path, monkeypatch):
    lines = [{"story": story.context} for story in tiny.STORIES]
    data = tiny.write_lines(tmp_path / "stories.jsonl", [{"story": ["On and on " * 40 + "it went."]}, *lines])
    command = ["generate", f"--model={trained / 'model'}", f"--data={data}", "--batch_size=2", "--skip_overlong"]
    with monkeypatch.context() as patch:
        patch.setattr(generation, "stop_requested", iter([False, True]).__next__)
        status, printed, log = ceg(*command, f"--output={output}")
    assert (status, printed.count("Ending:")) == (0, 2) and "Run the same command again" in log
    assert not storage.exists(output / "predictions.jsonl")
    assert ceg(*command, f"--output={output}", "--max_new_tokens=2")[1].count("Ending:") == 4  # other work
    assert ceg(*command, f"--output={output}")[1].count("Ending:") == 2
    endings = [line["ending"] for line in tiny.read_lines(output / "predictions.jsonl")]
    assert endings == ["", *(story.ending for story in tiny.STORIES)]
    assert set(storage.names(output)) - {".lock"} == {"predictions.jsonl", "generation.json", "replaced-1"}


def test_a_subfolder_of_also_goes_aside_with_the_results_that_it_belongs_to(ceg, evaluate, output):
    assert ceg(*evaluate, f"--output={output}", "--also=samples=4,temperature=3")[0] == 0
    first = results(output / ALSO)
    storage.write_bytes(output / "mine" / "metrics.json", b"{}")
    assert ceg(*evaluate, f"--output={output}")[0] == 0 and results(output / ALSO) == first
    assert ceg(*evaluate, f"--output={output}", "--split=dev")[0] == 0
    assert results(output / "replaced-1" / ALSO) == first
    assert ALSO not in storage.names(output) and storage.exists(output / "mine" / "metrics.json")
