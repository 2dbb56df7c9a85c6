"""`ceg generate --skip_overlong`."""

from ceg_jax.data.records import Story
from ceg_jax.family.generation import overlong_stories
from tests import tiny

LONG = "On and on " * 40 + "it went."
LINES = [{"story": story.context} for story in tiny.STORIES]


def test_an_overlong_story_keeps_its_row_and_says_why(ceg, trained, tmp_path):
    data = tiny.write_lines(tmp_path / "stories.jsonl", [LINES[0], {"story": [LONG]}, *LINES[1:], {"story": [LONG]}])
    command = ["generate", f"--model={trained / 'model'}", f"--data={data}", f"--output={tmp_path / 'out'}"]
    status, _, log = ceg(*command)
    assert status == 2 and "row 2" in log and "--skip_overlong skips all such stories (2)" in log

    status, _, log = ceg(*command, "--skip_overlong")
    lines, endings = tiny.read_lines(tmp_path / "out" / "predictions.jsonl"), [s.ending for s in tiny.STORIES]
    assert status == 0 and all(f"Skipped {data}, row {row}: the story has" in log for row in (2, 6))
    assert [line["ending"] for line in lines] == [endings[0], "", *endings[1:], ""]
    assert [row for row, line in enumerate(lines, 1) if "skipped" in line] == [2, 6]


def test_a_given_event_can_make_a_story_overlong(ceg, trained, tmp_path):
    story = tiny.STORIES[2]
    lines = [{"story": story.context, "origin_sentence": events} for events in ([LONG, "a", "b"], story.events)]
    flags = [f"--data={tiny.write_lines(tmp_path / 'stories.jsonl', lines)}", "--events=given", "--skip_overlong"]
    status, output, _ = ceg("generate", f"--model={trained / 'model'}", *flags)
    assert status == 0 and output.startswith("Skipped") and f"Ending: {story.ending}" in output


def test_nothing_but_overlong_stories_is_an_error(ceg, trained):
    status, _, log = ceg("generate", f"--model={trained / 'model'}", f"--story={LONG}", "--skip_overlong")
    assert status == 2 and "positions" in log


def test_each_is_found_in_any_chunk():
    stories = [Story((LONG if place in (0, 63, 64, 199) else "Short.",)) for place in range(200)]
    assert list(overlong_stories(stories, tiny.spec().check)) == [0, 63, 64, 199]


def test_an_overlong_event_is_skipped_with_its_own_story_before_any_is_shuffled(ceg, trained, tmp_path):
    lines = [{"story": ["Ed sang."], "origin_sentence": [LONG, "a", "b"]}]
    lines += [{"story": story.context, "origin_sentence": story.events} for story in tiny.STORIES[1:3]]
    flags = [f"--data={tiny.write_lines(tmp_path / 'stories.jsonl', lines)}", "--events=shuffled", "--skip_overlong"]
    status, output, _ = ceg("generate", f"--model={trained / 'model'}", *flags)
    assert status == 0 and output.startswith("Skipped") and output.count("Ending:") == 2
