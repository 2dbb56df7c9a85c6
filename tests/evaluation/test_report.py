"""`ceg report`. The search is tested in Chromium, where that is installed."""

import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote

import pytest

from ceg_jax.evaluation.curves import read_charts

MARKUP = "</script><blink>{{ 7 * 7 }} & <!-- 🦉"
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-sandbox --dump-dom"
)


class Page(HTMLParser):
    """The tags of a page, the addresses that it refers to, and each piece of text with the tag before it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.texts.append((self.tags[-1], data.strip()))

    def text_in(self, *tags):
        return [text for tag, text in self.texts if tag in tags]


def written():
    return Page(Path("page.html").read_text(encoding="utf-8"))


@pytest.fixture
def browse(tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")

    def search(query):
        address = f"{(tmp_path / 'page.html').as_uri()}?q={quote(query)}"
        command = [chromium, *BROWSER_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", address]
        return Page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout)

    return search


def test_the_page_has_scores_and_curves_and_needs_no_other_file(ceg, write_run, write_output):
    write_run("joint", ["It came back home"], sample=True)
    ceg("report", "joint", write_output("beams", ["It came back late"]), "--output=page.html")
    page = written()
    assert {"100.00", "75.00", "-25.00", "sample data"} <= set(page.text_in("td"))
    assert page.text_in("figcaption") == ["Ending loss", "Dev BLEU-1"]
    assert all(address.startswith(("#", "data:")) for address in page.addresses)


def test_names_and_stories_add_no_markup(ceg, write_run):
    ceg("report", f"<blink>={write_run('joint', [MARKUP], relations=[MARKUP])}", "--output=page.html")
    page = written()
    assert "blink" not in page.tags
    assert page.tags.count("script") == 2
    assert "<blink>" in page.text_in("span")


def test_a_run_in_progress_shows_its_curves(ceg, write_run):
    with (write_run("joint") / "joint" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "ending_loss": NaN}\n{"step": 7, "lo')
    assert "has not finished" in ceg("report", "joint", "--output=page.html").err
    assert written().text_in("h2") == ["Training"]


def test_a_damaged_log_names_its_row(ceg, write_run):
    (write_run("joint") / "joint" / "metrics.jsonl").write_text('{"step": 1}\nrubbish\n')
    assert "metrics.jsonl, row 2" in ceg("report", "joint", "--output=page.html", status=2).err
    assert not Path("page.html").exists()


def test_a_long_curve_is_averaged_over_neighbouring_steps(write_run):
    loss, dev = read_charts({"joint": write_run("joint", steps=600)})
    assert loss.curves["joint"].shape == (300, 2)
    assert loss.curves["joint"][0].tolist() == [1.5, (1 + 1 / 2) / 2]
    assert dev.curves["joint"].tolist() == [[600, 20]]


def test_only_a_page_is_replaced(ceg, write_output):
    result = ceg("report", write_output("a", ["Ant"]), "--output=a/predictions.jsonl", status=2)
    assert "report.html" in result.err


def test_a_browser_pages_and_searches_the_stories(ceg, write_output, browse):
    endings = ["It slept."] * 43 + ["It ate (a lot).", MARKUP]
    ceg("report", write_output("a", endings, relations=["cause", "effect"]), "--output=page.html", "--as_written")

    everything = browse("")
    assert (everything.text_in("output"), everything.tags.count("article")) == (["1 to 20 of 45"], 20)

    found = browse('"ATE (a" owl')
    assert (found.text_in("h3"), found.text_in("mark")[0]) == (["Story #44"], "Owl")
    events = [text for text in found.text_in("td") if re.match("cause|effect", text)]
    assert events == ["cause 43/1", "cause 43/2", "effect 43/1", "effect 43/2"]

    by_event = browse("44/2")
    assert by_event.text_in("dd") == [MARKUP, "It came back home"]
    assert "blink" not in by_event.tags
