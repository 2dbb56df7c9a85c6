"""A served model's endings, and what all its uses share: calls, saved answers, faults and prompts."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest

from ceg_jax import Story, UserError, interrupts
from ceg_jax.data.stories import read_stories
from ceg_jax.served.client import Answer
from ceg_jax.served.prompt import Prompt
from ceg_jax.served.tasks import draw_shots
from tests import tiny
from tests.pages import blocks

SAMPLE = read_stories("sample")
TEST = SAMPLE.split("test")


@pytest.fixture
def evaluate(ceg, server):
    return lambda *flags: ceg("evaluate", *server.flags, "--data=sample", "--output=out", *flags)


def place_of(message):
    return next(place for place, story in enumerate(TEST) if " ".join(story.context) in message)


def test_a_model_that_knows_the_gold_endings_scores_100_and_was_never_shown_one(evaluate, server):
    server.reply = lambda message: TEST[place_of(message)].ending
    assert evaluate("--shots=3", "--max_new_tokens=30")[0] == 0
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["bleu_4"] == pytest.approx(100) and metrics["seen_in_training"] is None
    assert len(server.chats) == 8 and not any(story.ending in chat for story in TEST for chat in server.chats)
    request, record = server.requests[0], metrics["settings"]["served"]
    assert (request["model"], request["temperature"], request["max_tokens"]) == ("org/mock-7b", 0, 30)
    shown = [message["content"] for message in request["messages"] if message["role"] == "assistant"]
    assert len(shown) == 3 and set(shown) <= {story.ending for story in SAMPLE.split("train")}
    assert [shot[-1] for shot in record["shots"]] == shown
    assert record["prompt"][0] == ["system", request["messages"][0]["content"]]


def test_no_shot_shares_a_context_or_an_ending_with_a_scored_story():
    scored, fair = Story(("Al ran.",), "He won."), Story(("Bo sat.",), "He slept.")
    train = [Story(("AL RAN!",), "He lost."), Story(("Cy swam.",), "he won"), Story(("He won.",), "Di sang."), fair]
    assert all(draw_shots(train, [scored], 1, seed) == [fair] for seed in range(8))
    with pytest.raises(UserError, match="there are 1"):
        draw_shots(train, [scored], 2, 0)


def test_calls_run_side_by_side_and_keep_their_stories(evaluate, server):
    together = threading.Barrier(4, timeout=20)
    server.reply = lambda message: f"Ending {place_of(message) + 0 * together.wait()}."
    assert evaluate("--parallel=4")[0] == 0
    endings = [line["ending"] for line in tiny.read_lines(Path("out/predictions.jsonl"))]
    assert endings == [f"Ending {place}." for place in range(8)]


def test_a_busy_server_is_asked_again(evaluate, server):
    replies = iter([(429, {}), (503, {}), "At last."])
    server.reply = lambda _: next(replies)
    assert evaluate("--limit=1")[0] == 0 and "At last." in Path("out/predictions.jsonl").read_text()


def test_an_error_keeps_every_other_answer_and_half_a_line_is_ignored(evaluate, server):
    server.reply = lambda message: (404, {"detail": "Gone."}) if place_of(message) == 0 else "Fine."
    status, _, log = evaluate()
    assert status == 2 and '404: {"detail": "Gone."}' in log and not Path("out/metrics.json").exists()
    with Path("out/answers.jsonl").open("a") as file:
        file.write('{"key": "12')
    server.reply = lambda _: "Fine."
    assert evaluate()[0] == evaluate()[0] == 0
    assert sorted(map(place_of, server.chats)) == [0, *range(8)]


def test_ctrl_c_saves_the_call_under_way_and_the_same_command_finds_its_folder(ceg, server):
    def reply(_):
        if len(server.requests) == 3:
            os.kill(os.getpid(), signal.SIGINT)
            interrupts._requested.wait(20)
        return "Fine."

    server.reply, command = reply, ("evaluate", *server.flags, "--data=sample")
    status, output, log = ceg(*command, "--parallel=1")
    assert (status, output, len(server.requests)) == (0, "", 3) and "Stopped" in log
    assert "BLEU-1" in ceg(*command)[1] and sorted(map(place_of, server.chats)) == list(range(8))


def test_a_second_ctrl_c_still_keeps_the_call_under_way(evaluate, server, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("ceg_jax.served.client.wait", interrupted)
        assert evaluate("--limit=1")[0] == 130
    assert evaluate("--limit=1")[0] == 0 and len(server.requests) == 1


def test_answers_in_a_bucket_are_not_asked_for_again(evaluate, server):
    assert evaluate("--output=gs://b/out", "--limit=2")[0] == evaluate("--output=gs://b/out", "--limit=3")[0] == 0
    assert len(server.requests) == 3


def test_a_trial_serves_the_whole_but_another_model_is_asked_anew(evaluate, server):
    evaluate("--limit=2", "--shots=2")
    evaluate("--shots=2")
    assert len(server.requests) == 8
    evaluate("--shots=2", "--limit=2", "--model=another")
    assert len(server.requests) == 10


def test_a_higher_limit_asks_again_only_for_what_was_cut_off(evaluate, server):
    server.reply = lambda message: "Fine." if place_of(message) else {"content": "It", "finish_reason": "length"}
    evaluate()
    server.reply = lambda _: "It took long."
    assert "unusable" not in evaluate("--max_new_tokens=99")[2]
    assert list(map(place_of, server.chats[8:])) == [0]


def test_unusable_answers_are_scored_as_empty_and_counted_in_every_table(ceg, evaluate, server):
    replies = [
        {"content": None},
        {"content": "He went to the", "finish_reason": "length"},
        {"content": None, "refusal": "No."},
        "I'm sorry, but I can't write that.",
        (400, {"error": {"code": "content_filter"}}),
        "<think>Hm.</think>\n It\nrained.",
        "I can't help but smile.",
        " \n",
    ]
    server.reply = lambda message: replies[place_of(message)]
    status, output, log = evaluate()
    lines = tiny.read_lines(Path("out/predictions.jsonl"))
    assert [line["ending"] for line in lines] == [*[""] * 5, "It rained.", "I can't help but smile.", ""]
    assert [line.get("unusable") for line in lines] == ["empty", "cut off", *["refused"] * 3, None, None, "empty"]
    assert status == 0 and "6 of 8 answers are unusable: 2 empty, 1 cut off, 3 refused" in log
    assert "answers refused, scored as empty 3" in " ".join(output.split())
    ceg("evaluate", "--predictions=out/predictions.jsonl", "--data=sample", "--output=again")
    assert ceg("compare", "out", "again", "--format=csv")[1].count("6 of its 8 answers unusable") == 2


@pytest.mark.parametrize(
    "text", ["As an AI, I have no view.", "I cannot assist with that.", "Sorry, I\u2019m unable to."]
)
def test_a_refusal_in_plain_words_is_known(text):
    assert Answer.of(text, "stop") == ("", "refused")


def test_an_ending_about_an_ai_researcher_is_no_refusal():
    assert not Answer.of("As an AI researcher, she was thrilled.", "stop").fault


def test_an_answer_that_the_server_broke_off_is_not_kept(evaluate, server):
    server.reply = lambda _: {"content": "She went to the", "finish_reason": "abort"}
    status, _, log = evaluate("--limit=1")
    assert status == 2 and "broke the answer off" in log
    server.reply = lambda _: "She went home."
    assert (
        evaluate("--limit=1")[0] == 0
        and tiny.read_lines(Path("out/predictions.jsonl"))[0]["ending"] == "She went home."
    )


def test_draws_of_as_many_shots_are_seeds_of_one_system(ceg, evaluate, server):
    for seed, shots in enumerate((2, 2, 3)):
        server.reply = lambda _, seed=seed: f"It took {seed} days."
        evaluate(f"--shots={shots}", f"--seed={seed}", "--limit=2", f"--output=few/seed-{seed}")
        status, _, log = ceg("compare", "few")
        assert status == (0 if shots == 2 else 2)
    assert "differ in --shots" in log


@pytest.mark.parametrize(
    ("reply", "cause"), [("", "1 of 1 answers are unusable"), ((200, {}), "not a chat completion"), ((307, {}), "307")]
)
def test_nothing_is_scored_without_an_answer_and_no_redirect_is_followed(evaluate, server, reply, cause):
    server.reply = lambda _: reply
    status, _, log = evaluate("--limit=1")
    assert status == 2 and cause in log and not Path("out/metrics.json").exists()
    assert [request["path"] for request in server.requests] == ["/v1/chat/completions"]


def test_the_key_is_sent_but_never_written_or_shown(evaluate, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key\n")
    shown = evaluate("--limit=1")[1:]
    server.reply = lambda _: (401, {"error": {"message": "made-up-key is wrong"}})
    shown += evaluate()[1:] + evaluate(f"--server={server.url}?key=made-up-key")[1:]
    shown += evaluate("--server=" + server.url.replace("//", "//me:made-up-key@"))[1:]
    assert {request["key"] for request in server.requests} == {"Bearer made-up-key"} and "is wrong" in shown[3]
    assert "made-up-key" not in "".join([*shown, *(file.read_text() for file in Path("out").iterdir())])


def test_the_environment_names_no_server(ceg, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert "needs --server" in ceg("evaluate", "--model=mock", "--data=sample", "--shots=1")[2]
    assert "--server" in ceg("judge", "sheet.csv", "--model=mock", "--output=rated.csv")[2]
    assert not server.requests


@pytest.mark.parametrize(
    "flag", ["--beams=4", "--events=given", "--parallel=0", "--server=127.0.0.1", "--shots_from=sample", "--shots=999"]
)
def test_a_flag_that_cannot_be_followed_is_refused_before_any_call(evaluate, server, flag):
    status, _, log = evaluate(flag)
    assert status == 2 and flag.partition("=")[0] in log.splitlines()[-1] and not server.requests


def test_generate_sends_the_docs_prompt_and_leaves_a_storys_text_as_it_is(ceg, server):
    Path("mine.txt").write_text(blocks("served-models.md", "text")[0].replace("\n", "\r\n"), encoding="utf-8-sig")
    story = "Al typed <story> and [assistant]. It was \\1 late."
    status, output, _ = ceg("generate", *server.flags, f"--story={story}", "--prompt=mine.txt", "--output=out")
    assert status == 0 and "Ending: It ended well." in output
    assert server.requests[0]["messages"] == [
        {"role": "system", "content": "You write for children."},
        {"role": "user", "content": f"End this story in one sentence: {story}"},
    ]
    assert "You write for children." in Path("out/generation.json").read_text()


@pytest.mark.parametrize(
    "text", ["", "Go on: {story}", "<story> <ending>", "<story>\n[assistant]\nSo", "[system] <story>\n[user] <story>"]
)
def test_a_prompt_with_the_wrong_slots_is_refused(tmp_path, text):
    (tmp_path / "mine.txt").write_text(text)
    with pytest.raises(UserError, match=r"mine.txt: .* holds <story>, and have no other slot"):
        Prompt.read("ending", str(tmp_path / "mine.txt"))
