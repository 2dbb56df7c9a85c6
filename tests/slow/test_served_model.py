"""A real language model behind `transformers serve`, as the teacher, a baseline and the judge."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import tiny

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    # Torch's threads wait for each other, which takes very long while other tests hold the cores.
    with subprocess.Popen([*command, "--dtype=float32"], env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
        try:
            deadline = time.monotonic() + 600
            while not is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_it_labels_stories_is_scored_and_judges_itself_and_ceg(ceg, world, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    served = (f"--server={url}", f"--model={MODEL}")
    changes = {"data.knowledge": "", "teacher.server": url, "teacher.model": MODEL, "decode.max_new_tokens": 24}
    tiny.write_bart(tmp_path / "bart", max_position_embeddings=512)
    changes |= {"model.pretrained": "bart", "data.max_events_per_story": 2, "joint.max_steps": 60}
    assert ceg(*world.train("ceg", changes))[0] == 0
    events = [event for line in tiny.read_lines(Path("ceg/labelled/train.txt")) for event in line["origin_sentence"]]
    assert len(set(filter(None, events))) >= 5

    assert ceg("evaluate", *served, f"--data={world.root / 'stories'}", "--output=llm")[0] == 0
    endings = [line["ending"] for line in tiny.read_lines(Path("llm/predictions.jsonl"))]
    assert sum(len(ending.split()) > 2 for ending in set(endings)) >= 3

    assert ceg("sheet", "ceg", "llm", "--output=sheet.csv", "--key=key.json")[0] == 0
    assert ceg("judge", "sheet.csv", *served, "--output=rated.csv")[0] == 0
    record = json.loads(Path("rated-answers/served.json").read_text())
    assert sum(record["unusable"].values()) < record["answers"] / 2
    status, table, _ = ceg("ratings", "rated.csv", "--key=key.json", "--output=rated")
    assert status == 0 and "Model-rated fluency" in table
    assert ceg("compare", "rated/ceg", "rated/llm")[0] == 0


def test_an_answer_that_the_server_cuts_off_is_no_ending(ceg, url, tmp_path):
    flags = (f"--server={url}", f"--model={MODEL}", f"--output={tmp_path}", "--max_new_tokens=2")
    status, output, log = ceg("generate", *flags, "--story=Mia baked a cake. Her dog saw it.")
    assert (status, output) == (2, "") and "1 cut off" in log
