import pytest

from ceg_jax.ceg.relations import PAPER_RELATIONS, keep_types, read_relations
from ceg_jax.data.records import Relation
from ceg_jax.errors import UserError


def test_the_default_is_five_causes_then_five_effects():
    types = ["event", "emotion", "location", "possession", "attribute"]
    expected = [(f"{side}_{kind}", kind) for side in ("cause", "effect") for kind in types]
    assert [(relation.name, relation.type) for relation in read_relations("")] == expected


def test_the_prompts_are_the_releases_word_for_word(shared):
    rows = [line for line in (shared / "MODEL.md").read_text().splitlines() if line.endswith(" is` |")]
    assert [relation.prompt for relation in PAPER_RELATIONS] == [row.split("`")[1] for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own.csv", 'name,type,prompt\nwhy,goal,"why <sentence>, {0}?"\n'),
        ("own.tsv", "Prompt\tName\tType\nwhy <sentence>, {0}?\twhy\tgoal\n"),
        ("own.jsonl", '{"name": "why", "type": "goal", "prompt": "why <sentence>, {0}?"}\n'),
    ],
)
def test_own_relations_come_from_a_table_or_json_lines(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_relations(str(tmp_path / name)) == (Relation("why", "goal", "why <sentence>, {0}?"),)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "holds no relations"),
        ("a,t,no slot", "row 2: .* holds it 0 times"),
        ("a,t,<sentence> <sentence>", "row 2: .* holds it 2 times"),
        ("a,,<sentence>", "row 2: the type is empty"),
        ("a,all,<sentence>", "row 2: a type cannot be 'all'"),
        ("a,t,<sentence>\na,u,<sentence>", "row 3: the name 'a' is used twice"),
        ("a,goal,<sentence>\nb,Goal,<sentence>", "row 3: the type 'Goal' is spelt 'goal' above"),
    ],
)
def test_a_faulty_relation_is_refused(tmp_path, rows, message):
    (tmp_path / "own.csv").write_text(f"name,type,prompt\n{rows}\n")
    with pytest.raises(UserError, match=message):
        read_relations(str(tmp_path / "own.csv"))


def test_kept_types_stay_in_the_order_of_the_relations():
    kept = [relation.name for relation in keep_types(PAPER_RELATIONS, "location, event")]
    assert kept == ["cause_event", "cause_location", "effect_event", "effect_location"]


@pytest.mark.parametrize("types", ["", "all"])
def test_no_choice_keeps_every_type(types):
    assert keep_types(PAPER_RELATIONS, types) == PAPER_RELATIONS


@pytest.mark.parametrize("types", ["event,emotions", ","])
def test_an_unknown_type_is_refused_with_the_known_ones(types):
    with pytest.raises(UserError, match=r"Unknown relation type .* event, emotion, location"):
        keep_types(PAPER_RELATIONS, types)
