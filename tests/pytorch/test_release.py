import dataclasses
import json
import os

import jax
import numpy as np
import pytest

from ceg_jax import load_model
from ceg_jax.ceg.pytorch import parity
from ceg_jax.ceg.pytorch.checkpoint_file import read_checkpoint
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.cli import main
from ceg_jax.data.stories import read_stories
from ceg_jax.family.saved import load_params, load_spec, save_model
from tests import tiny

torch = pytest.importorskip("torch")

FC1 = "bart_model.model.decoder.layers.0.fc1.weight"


def as_the_releases(memory="states", **sizes):
    spec = tiny.spec(memory, release_tokens=True, **sizes)
    return dataclasses.replace(spec, relations=spec.relations and PAPER_RELATIONS, label_relations=PAPER_RELATIONS)


@pytest.fixture(scope="module")
def reference(shared):
    return shared / "reference" / "tiny"


@pytest.fixture(scope="module")
def imported(reference, tmp_path_factory):
    """The authors' tiny checkpoint in each memory setting; states is what the file says."""
    root = tmp_path_factory.mktemp("imported")
    source = ["import", f"--checkpoint={reference / 'authors.ckpt'}", f"--pretrained={reference / 'tiny-bart'}"]
    for memory, flags in (("states", []), ("text", ["--memory=text"]), ("none", ["--memory=none"])):
        assert main([*source, *flags, f"--output={root / memory}"]) == 0
    return root


@pytest.mark.parametrize("memory", ["states", "text", "none"])
def test_the_releases_losses_and_gradient_norms_are_reproduced(reference, imported, memory):
    spec, stories = load_spec(imported / memory), read_stories(str(reference / "stories.jsonl")).split("all")
    ours = parity.compute(spec, load_params(imported / memory, spec), stories)
    checks = list(parity.against_release(ours, json.loads((reference / "expected.json").read_text())[memory]))
    assert len(checks) >= 6
    assert [check for check in checks if not check.passed] == []


@pytest.mark.parametrize(("memory", "fault"), [("states", False), ("states", True), ("text", False), ("none", False)])
def test_the_releases_greedy_outputs_are_reproduced_string_for_string(reference, imported, memory, fault):
    stories = read_stories(str(reference / "stories.jsonl")).split("all")
    expected = json.loads((reference / "expected.json").read_text())[memory]["greedy" + "_with_position_fault" * fault]
    found = load_model(imported / memory).generate(
        stories, events="generated", release_positions=fault, batch_size=len(stories)
    )
    assert [(p.ending, list(p.events)) for p in found] == [(e["ending"], e.get("events") or []) for e in expected]


def test_import_then_export_gives_the_releases_keys_and_every_used_tensor(ceg, reference, imported, tmp_path):
    assert ceg("export", f"--model={imported / 'states'}", f"--output={tmp_path / 'out.ckpt'}")[0] == 0
    ours, (theirs, _) = (
        torch.load(tmp_path / "out.ckpt", weights_only=True),
        read_checkpoint(reference / "authors.ckpt"),
    )
    assert {name: tuple(t.shape) for name, t in ours["state_dict"].items()} == {n: t.shape for n, t in theirs.items()}
    for name in (name for name in theirs if "second_encoder_attn" not in name):
        assert ours["state_dict"][name].numpy().tobytes() == theirs[name].tobytes()
    assert ours["hyper_parameters"]["inference_type"] == "all_hidden_states"


@pytest.fixture
def round_trip(ceg, world, tmp_path):
    """Exports a tiny model, lets `change` alter the file's contents, and imports it into tmp_path/back."""

    def run(change=lambda stored: None, spec=None, rewrite=lambda data: data):
        spec, file = spec or as_the_releases(), tmp_path / "model.ckpt"
        save_model(tmp_path / "model", spec, tiny.params(spec.config))
        assert ceg("export", f"--model={tmp_path / 'model'}", f"--output={file}")[0] == 0
        stored = torch.load(file, weights_only=True)
        change(stored)
        torch.save(stored, file)
        file.write_bytes(rewrite(file.read_bytes()))
        return ceg(
            "import", f"--checkpoint={file}", f"--pretrained={world.root / 'bart'}", f"--output={tmp_path / 'back'}"
        )

    return run


@pytest.mark.parametrize("memory", ["text", "none"])
def test_a_model_comes_back_with_its_memory_relations_and_weights(round_trip, tmp_path, memory):
    spec = as_the_releases(memory)
    status, output, _ = round_trip(spec=spec)
    assert status == 0
    assert output.splitlines()[-1].startswith("python evaluate.py") and "--release_positions" in output
    back = load_spec(tmp_path / "back")
    assert (back.config, back.relations) == (spec.config, spec.relations)
    jax.tree.map(np.testing.assert_array_equal, load_params(tmp_path / "back", back), tiny.params(spec.config))


def test_a_subset_of_relations_is_paired_correctly_with_a_warning(round_trip, tmp_path):
    settings = {"inference_type": "all_hidden_states", "relation_type_list": [1, 6]}
    status, _, log = round_trip(lambda stored: stored.update(hyper_parameters=settings))
    assert status == 0 and "wrong sentences' prompts" in log
    assert [relation.name for relation in load_spec(tmp_path / "back").relations] == ["cause_emotion", "effect_emotion"]


def test_a_checkpoint_that_was_exported_with_its_own_relations_keeps_them(round_trip, tmp_path):
    own = {"relation_type_list": [0, 1], "ceg_jax": {"relations": list(map(dataclasses.asdict, tiny.RELATIONS))}}
    assert round_trip(lambda stored: stored["hyper_parameters"].update(own))[0] == 0
    assert load_spec(tmp_path / "back").relations == tiny.RELATIONS[:2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tiny.spec(release_tokens=True), "relations of its own"),
        (dataclasses.replace(as_the_releases(), relations=PAPER_RELATIONS[:2]), "only some of the relations"),
    ],
)
def test_a_model_that_the_release_would_prompt_wrongly_is_not_exported(ceg, tmp_path, spec, message):
    save_model(tmp_path / "model", spec, tiny.params(spec.config))
    status, _, log = ceg("export", f"--model={tmp_path / 'model'}", f"--output={tmp_path / 'a.ckpt'}")
    assert status == 2 and message in log


def test_pickled_code_is_not_run(round_trip, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    round_trip(lambda stored: stored["hyper_parameters"].update(extra=Maker()))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"change": lambda s: s["state_dict"].pop(FC1)}, f"lacks tensor {FC1}."),
        ({"change": lambda s: s["state_dict"].update(gate=torch.ones(1))}, "has the extra tensor gate."),
        (
            {"change": lambda s: s["state_dict"].update({FC1: torch.ones(2, 2)})},
            f"{FC1} has shape (2, 2), not (64, 32)",
        ),
        ({"change": lambda s: s["state_dict"]["bart_model.final_logits_bias"].add_(1)}, "logits_bias is not zero"),
        ({"change": lambda s: s["state_dict"].update({"bart_model.lm_head.weight": torch.ones(512, 32)})}, "differs"),
        ({"change": lambda s: s["hyper_parameters"].update(one_crossattention=False)}, "--one_crossattention"),
        ({"change": lambda s: s["hyper_parameters"].update(inference_type="other")}, "Choose the memory with --memory"),
        ({"change": lambda s: s.pop("state_dict")}, "has no state_dict"),
        ({"spec": as_the_releases(d_model=16)}, "name that with --pretrained"),
        ({"spec": as_the_releases(encoder_layers=2)}, "name that with --pretrained"),
        ({"rewrite": lambda data: data[: len(data) // 2]}, "is cut short"),
        ({"rewrite": lambda data: b"<html>Quota exceeded</html>"}, "is not a PyTorch checkpoint"),
    ],
)
def test_a_bad_checkpoint_gets_a_message_that_names_the_cause(round_trip, tmp_path, fault, message):
    status, _, log = round_trip(**fault)
    assert status == 2 and message in log
    assert not (tmp_path / "back").exists()


def test_a_missing_torch_says_how_to_install_it(ceg, tmp_path, monkeypatch):
    monkeypatch.setattr("ceg_jax.ceg.pytorch.find_spec", lambda _: None)
    status, _, log = ceg("import", "--checkpoint=any.ckpt", f"--output={tmp_path / 'model'}")
    assert status == 2 and "needs PyTorch" in log and "pip install" in log


def test_a_model_with_a_start_token_is_not_exported_to_the_release(ceg, tmp_path):
    save_model(tmp_path / "model", tiny.spec(), tiny.params(tiny.spec().config))
    status, _, log = ceg("export", f"--model={tmp_path / 'model'}", f"--output={tmp_path / 'a.ckpt'}")
    assert status == 2 and "configs/release.py" in log and not (tmp_path / "a.ckpt").exists()


@pytest.mark.parametrize(
    ("teacher", "output", "message"), [(True, "a.ckpt", "no teacher"), (False, "a", "two decoders")]
)
def test_a_model_is_not_exported_to_a_format_that_cannot_hold_it(ceg, tmp_path, teacher, output, message):
    spec = tiny.spec(teacher=teacher)
    save_model(tmp_path / "model", spec, tiny.params(spec.config))
    status, _, log = ceg("export", f"--model={tmp_path / 'model'}", f"--output={tmp_path / output}")
    assert status == 2 and message in log
