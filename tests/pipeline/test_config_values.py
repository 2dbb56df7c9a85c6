import pytest

from ceg_jax.errors import UserError
from ceg_jax.pipeline.config import load_settings, parse_overrides
from ceg_jax.pipeline.experiment import open_run

OF_JOINT = """
from ceg_jax import load_config

def get_config():
    config = load_config("joint")
    config.model.family = "gpt2"
    {}
    return config
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (OF_JOINT.format("config.model.pretrained = 'facebook/bart-base'"), "facebook/bart-base"),
        (OF_JOINT.format("config.model.update(pretrained='facebook/bart-base')"), "facebook/bart-base"),
        (
            "get_config = lambda: {'model': {'family': 'gpt2', 'pretrained': 'facebook/bart-base'}}",
            "facebook/bart-base",
        ),
        (OF_JOINT.format(""), "openai-community/gpt2"),
    ],
)
def test_a_family_gets_what_its_config_assigns_even_where_that_is_cegs_default(tmp_path, text, expected):
    (tmp_path / "mine.py").write_text(text)
    assert load_settings(str(tmp_path / "mine.py"), {}).options.pretrained == expected


def test_a_deep_copy_of_a_config_knows_what_was_assigned(tmp_path):
    for change, expected in (("", "openai-community/gpt2"), ("config.model.pretrained = 'other'", "other")):
        text = OF_JOINT.format(change).replace("return config", "return __import__('copy').deepcopy(config)")
        (tmp_path / "mine.py").write_text(text)
        assert load_settings(str(tmp_path / "mine.py"), {}).options.pretrained == expected


def test_a_run_trains_a_subclass_of_ceg_and_refuses_a_family_that_it_cannot_prepare(world, tmp_path, monkeypatch):
    source = """
from ceg_jax.ceg.family import CegFamily
from ceg_jax.family.base import Family
class Mine(CegFamily): pass
class Bare(Family): Options = CegFamily.Options
Bare.__abstractmethods__ = frozenset()
"""
    (tmp_path / "subclasses.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    settings = load_settings("joint", parse_overrides(world.settings({"model.family": "subclasses:Mine"})))
    assert type(open_run(settings).spec).__name__ == "Mine"
    with pytest.raises(UserError, match="not a subclass"):
        open_run(settings.changed({"model.family": "subclasses:Bare"}))
