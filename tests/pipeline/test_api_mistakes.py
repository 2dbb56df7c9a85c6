"""A wrong call of the Python API is a UserError."""

import pytest

from ceg_jax import Model, Story, UserError, load_config, load_model, score_endings
from ceg_jax.errors import public
from tests import tiny


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: load_model("runs/a/model", dtpye="bfloat16"), "'dtpye'. It takes folder, dtype, precision"),
        (lambda model: load_config(None), "not NoneType"),
        (lambda model: score_endings(["a"], ["a"], lowercase=True), "'lowercase'"),
        (lambda model: Story(("A.",), event=("b",)), "Story: .*'event'"),
        (lambda model: Story(("A.",), events=3), "tuples of events"),
        (lambda model: model.generate(), "missing a required argument"),
        (lambda model: model.loss({}, None, key=1), "'key'"),
        (lambda model: model.loss({}, tiny.STORIES), "Model.batch"),
        (lambda model: model.loss(None, None), "Model.params"),
    ],
)
def test_the_mistake_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call(Model(tiny.spec(), {}))


def test_a_fault_within_is_not_blamed_on_the_call():
    with pytest.raises(TypeError):
        public(lambda number: number + "")(1)
