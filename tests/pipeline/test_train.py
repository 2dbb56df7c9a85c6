import json
import shutil

import jax
import pytest

from ceg_jax import UserError, load_model
from ceg_jax.pipeline.config import SHIPPED, load_settings, parse_overrides
from ceg_jax.pipeline.experiment import open_run
from ceg_jax.storage.run_folder import RunFolder
from ceg_jax.storage.tensors import write_weights
from tests import tiny


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_a_tiny_model_learns_the_stories_by_heart_through_all_three_stages(trained):
    labels = [tuple(line["origin_sentence"]) for line in tiny.read_lines(trained / "labelled" / "train.txt")]
    assert labels == [story.events for story in tiny.STORIES]
    assert tiny.read_lines(trained / "test" / "predictions.jsonl") == [
        {
            "story": list(story.context),
            "target": story.ending,
            "ending": story.ending,
            "relations": ["wants", "feels", "needs"],
            "events": list(story.events),
        }
        for story in tiny.STORIES
    ]
    assert json.loads((trained / "test" / "metrics.json").read_text())["bleu_4"] == pytest.approx(100)


def test_a_finished_run_prints_its_scores_and_changes_nothing(ceg, world, trained):
    before = snapshot(trained)
    status, table, _ = ceg(*world.train(trained, {"joint.micro_batch_size": 1, "log.profile_steps": "3"}))
    assert status == 0 and "100.0000" in table
    assert snapshot(trained) == before


def test_other_settings_and_other_data_are_refused_by_name(ceg, world, trained, tmp_path):
    status, _, log = ceg(*world.train(trained, {"seed": 1, "joint.learning_rate": 0.5}))
    assert status == 2 and "seed was 44 and is now 1; joint.learning_rate was 0.01 and is now 0.5" in log
    stories = shutil.copytree(world.root / "stories", tmp_path / "stories")
    assert ceg(*world.train(trained, {"data.stories": stories}))[0] == 0
    (stories / "dev.txt").write_text((stories / "dev.txt").read_text().replace("gum", "tea"))
    status, _, log = ceg(*world.train(trained, {"data.stories": stories}))
    assert status == 2 and "the contents of data.stories differ" in log


def test_a_teacher_may_move_but_not_change_and_the_joint_keys_stay_free(ceg, world, trained, tmp_path):
    def label(teacher, changes=None):
        settings = {"data.knowledge": "", "teacher.model": teacher} | (changes or {})
        return ceg(*world.train(tmp_path / "run", settings), "--stop_after=labels")

    copy = shutil.copytree(trained / "teacher" / "model", tmp_path / "teacher")
    assert label(trained / "teacher" / "model")[0] == 0
    assert label(copy, {"joint.learning_rate": 0.5, "joint.init": trained / "model"})[0] == 0
    write_weights(copy / "weights.safetensors", tiny.params(tiny.spec(teacher=True).config))
    status, _, log = label(copy)
    assert status == 2 and "the contents of teacher.model differ" in log
    shorter = {"data.knowledge": "", "teacher.model": trained / "teacher" / "model", "joint.max_steps": 6}
    assert ceg(*world.train(tmp_path / "run", shorter))[0] == 0


def test_two_runs_cannot_write_one_folder(ceg, world, tmp_path):
    with RunFolder(tmp_path).lock():
        status, _, log = ceg(*world.train(tmp_path))
    assert status == 2 and "Another run is writing" in log


@pytest.mark.parametrize("kept", [0, 0.5, 0.6], ids=["empty", "half", "within a line"])
def test_labels_that_were_cut_short_are_finished_again(ceg, world, trained, tmp_path, kept):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("joint", "test"))
    shutil.rmtree(run / "model")
    whole = (run / "labelled" / "train.txt").read_bytes()
    size = len(b"".join(whole.splitlines(keepends=True)[:2])) if kept == 0.5 else int(kept * len(whole))
    (run / "labelled" / "train.txt").write_bytes(whole[:size])
    status, _, log = ceg(*world.train(run), "--stop_after=labels")
    assert status == 0 and f"train.txt was cut short at {2 if kept else 0} of 4 stories" in log
    assert (run / "labelled" / "train.txt").read_bytes() == whole


@pytest.mark.parametrize("kept", [0, 3])
def test_another_run_refuses_labels_that_were_cut_short(ceg, world, trained, tmp_path, kept):
    labels = shutil.copytree(trained / "labelled", tmp_path / "labelled")
    tiny.write_lines(labels / "train.txt", tiny.read_lines(labels / "train.txt")[:kept])
    status, _, log = ceg(*world.train_joint(tmp_path / "run", {"data.stories": labels}))
    assert status == 2 and f"train.txt was cut short: it has {kept} of the 4 stories" in log


def test_labels_that_lack_a_story_in_the_middle_are_refused_and_left_as_they_are(ceg, world, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("test"))
    first, _, *rest = tiny.read_lines(run / "labelled" / "train.txt")
    edited = tiny.write_lines(run / "labelled" / "train.txt", [first, *rest])
    status, _, log = ceg(*world.train(run))
    assert status == 2 and "train.txt, row 2" in log and len(tiny.read_lines(edited)) == 3


def test_a_diverged_run_exits_2_and_saves_no_model(ceg, world, tmp_path):
    status, _, log = ceg(*world.train_joint(tmp_path, {"joint.learning_rate": 4e5}))
    assert status == 2 and "joint.learning_rate" in log.splitlines()[-1]
    assert not (tmp_path / "model").exists() and not (tmp_path / "test").exists()


def test_weights_that_are_not_finite_are_neither_saved_nor_loaded(trained, tmp_path):
    model = load_model(shutil.copytree(trained / "model", tmp_path / "old"))
    model.params["embedding"] = model.params["embedding"] * float("nan")
    with pytest.raises(UserError, match="weights embedding are not finite"):
        model.save(tmp_path / "new")
    assert not (tmp_path / "new").exists()
    write_weights(tmp_path / "old" / "weights.safetensors", model.params)
    with pytest.raises(UserError, match="weights embedding are not finite"):
        load_model(tmp_path / "old")


def test_a_run_stops_after_the_stage_that_it_is_told_to(ceg, world, tmp_path):
    command = world.train(tmp_path, {"teacher.max_steps": 6})
    for stage, expected in (("teacher", {"teacher"}), ("labels", {"teacher", "labelled"})):
        assert ceg(*command, f"--stop_after={stage}")[0] == 0
        assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == expected


def test_the_teacher_trains_on_a_story_with_200_statements(ceg, world, tmp_path):
    statement = {"story": ["Cy found a coin.", "He bought gum."], "sentence": 0, "relation": "wants"}
    knowledge = tiny.write_lines(tmp_path / "many.jsonl", [statement | {"event": f"luck {n}"} for n in range(200)])
    changes = {"data.knowledge": knowledge, "teacher.max_steps": 2}
    assert ceg(*world.train(tmp_path / "run", changes), "--stop_after=teacher")[0] == 0
    first, second = (line["loss"] for line in tiny.read_lines(tmp_path / "run" / "teacher" / "metrics.jsonl"))
    assert second < first


@pytest.mark.long
def test_a_run_on_the_sample_says_so_at_its_start_and_beside_its_scores(ceg, tmp_path):
    tiny.write_bart(tmp_path / "bart", max_position_embeddings=512)
    settings = [f"--config.model.pretrained={tmp_path / 'bart'}", "--config.model.memory=none"]
    status, table, log = ceg("train", "--config=quickstart", f"--workdir={tmp_path / 'run'}", *settings)
    assert status == 0
    assert all("model-written" in text and "ROCStories" in text for text in (table, log))


def test_a_blind_teacher_never_reads_an_ending(world):
    plan = open_run(load_settings("ablation:blind_teacher", parse_overrides(world.settings())))
    assert {row.story for row in plan.knowledge} == {story.context for story in tiny.STORIES}
    assert plan.teacher.preprocessor.for_labelling(tiny.STORIES[0]).context == tiny.STORIES[0].context


def test_running_out_of_memory_names_the_keys_to_change(ceg, world, tmp_path, monkeypatch):
    monkeypatch.setattr("ceg_jax.training.loop.Trainer.train", lambda *_: jax.numpy.zeros(2**46).block_until_ready())
    status, _, log = ceg(*world.train_joint(tmp_path))
    assert status == 2 and "joint.micro_batch_size" in log and "model.remat" in log


@pytest.mark.parametrize(
    ("changes", "content", "message"),
    [
        ({"data.stories": "./nowhere.csv"}, None, "nowhere.csv"),
        ({"joint.epoch": 2}, None, "There is no config key joint.epoch. Did you mean joint.epochs?"),
        ({"model.memory": "state"}, None, "model.memory is 'state'; it must be 'states', 'text' or 'none'"),
        ({"joint.batch_size": "four"}, None, "joint.batch_size is 'four'; it must be a valid integer."),
        ({"joint.batch_size": 0}, None, "it must be greater than or equal to 1"),
        ({"joint.learning_rate": 0}, None, "joint.learning_rate is '0'; it must be greater than"),
        ({"teacher.learning_rate": 1e-50}, None, "teacher.learning_rate is '1e-50'; it must be greater than"),
        ({"model.relation_types": "mood"}, None, "Unknown relation type 'mood'"),
        ({"joint.clip_norm": "nan"}, None, "it must be a finite number"),
        ({"model.family": "gpt"}, None, "There is no family 'gpt'. Choose from ceg, gpt2, grf, iega, seq2seq, tcvae"),
        ({"model.family": "nowhere:Mine"}, None, "No module named 'nowhere'"),
        ({"model.family": "json:JSONDecoder"}, None, "is not a subclass"),
        ({"model.family": "gpt2"}, None, "is not a GPT-2"),
        ({"mesh.fsdp": 3}, None, "does not divide"),
        ({"data.knowledge": ""}, None, "would label it with junk"),
        ({"data.knowledge": "bad.csv"}, "story,text\nA.,B.\n", "selected_sentence"),
        ({"data.stories": "bad.csv"}, "", "bad.csv"),
        (
            {"data.stories": "bad.txt"},
            "".join(f"Story {n} has {'zq ' * 40}words. It ends.\n" for n in range(100)),
            "this BART has 64 positions",
        ),
    ],
)
def test_a_mistake_gets_one_message_before_any_weights_load(
    ceg, world, tmp_path, monkeypatch, changes, content, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ceg_jax.family.pretrained.read_tensors", None)
    if content is not None:
        (tmp_path / next(iter(changes.values()))).write_text(content)
    status, _, log = ceg(*world.train("run", changes))
    assert status == 2 and log.count("error: ") == 1 and message in log.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_the_joint_config_is_the_papers_recipe():
    settings = load_settings("joint", {})
    joint = settings.joint
    assert (joint.learning_rate, joint.batch_size, joint.epochs, joint.evals_per_epoch) == (4e-5, 4, 8, 4)
    assert (joint.warmup_ratio, joint.clip_norm, settings.seed, settings.model.dtype) == (0, 0, 44, "float32")


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.py")), ids=lambda path: path.stem)
def test_every_shipped_config_loads_by_name_and_by_file(path):
    assert load_settings(path.stem, {}) == load_settings(str(path), {})
