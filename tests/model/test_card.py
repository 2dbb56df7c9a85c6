"""What a saved model says of its training."""

import json

import jax

from ceg_jax import load_model
from ceg_jax.baselines.gpt2.family import Gpt2Family
from ceg_jax.baselines.seq2seq.family import Seq2SeqFamily
from ceg_jax.family.card import model_card
from ceg_jax.family.saved import save_model
from tests import tiny
from tests.families import small


def described(folder):
    return json.loads((folder / "model.json").read_text())


def test_a_model_records_its_recipe_without_this_machines_paths(world, trained):
    training, card = described(trained / "model")["training"], (trained / "model" / "README.md").read_text()
    assert (training["step"], training["steps"], training["settings"]["joint.learning_rate"]) == (100, 100, 0.01)
    assert training["settings"]["data.stories"] == "stories" and "step 100 of 100" in card
    assert str(world.root) not in json.dumps(training) + card
    teachers = described(trained / "teacher" / "model")["training"]["settings"]
    assert teachers["teacher.batch_size"] == 8 and "joint.epochs" not in teachers


def test_the_record_is_kept_only_with_the_weights_that_it_describes(trained, tmp_path):
    model = load_model(trained / "model")
    model.save(tmp_path / "same")
    model.params["embedding"] = jax.numpy.flip(model.params["embedding"])
    model.save(tmp_path / "changed")
    assert described(tmp_path / "same") == described(trained / "model")
    assert described(tmp_path / "changed")["training"] is None
    assert "no record of their training" in (tmp_path / "changed" / "README.md").read_text()


def test_a_card_shows_the_dev_score_and_keeps_a_setting_as_text(trained):
    description = described(trained / "model")
    description["training"] |= {"dev": {"bleu_1": 12.5}, "settings": {"data.stories": "<b>a|b\n# c"}}
    card = model_card(description, "")
    assert "12.50" in card
    assert "<b>" not in card and "a|b" not in card and "\n# c" not in card


def test_a_baselines_folder_holds_no_full_path(tmp_path):
    gpt2 = Gpt2Family.create(Gpt2Family.Options(str(tiny.write_gpt2(tmp_path / "gpt2"))), [])
    options = Seq2SeqFamily.Options(word_width=2, width=4, word_vectors=str(tmp_path / "glove.txt"))
    for name, spec in (("a", gpt2), ("b", Seq2SeqFamily.create(options, tiny.STORIES))):
        save_model(tmp_path / name, spec, small.weights_of(spec))
        assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / name).iterdir())
    assert described(tmp_path / "b")["options"]["word_vectors"] == "glove.txt"
