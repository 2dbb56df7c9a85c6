import pytest

from ceg_jax.pipeline.config import load_settings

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
