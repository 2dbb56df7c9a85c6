"""Downloads from a mirror that serves files by name and no listing."""

import hashlib
import http.server
import json
import shutil
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from ceg_jax import UserError, load_model
from ceg_jax.ceg.pretrained import Pretrained
from tests import tiny
from tests.processes import ROOT


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        file = self.server.folder / self.path.removeprefix("/someone/bart/resolve/main/").lstrip("/")
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if content else self.server.refusal)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(world, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder, server.asked, server.refusal = shutil.copytree(world.root / "bart", tmp_path / "bart"), [], 404
        server.commit = "a" * 40
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def in_shards_with_an_older_tokenizer(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).unlink()


@pytest.mark.parametrize("rearrange", [lambda folder: None, in_shards_with_an_older_tokenizer], ids=["whole", "shards"])
def test_a_bart_downloads_by_name_and_then_needs_no_network(mirror, rearrange):
    rearrange(mirror.folder)
    config, words = tiny.spec(teacher=True).config, ["Ann baked bread."]
    pretrained = Pretrained.open("someone/bart")
    assert pretrained.tokenizer.encode(words) == tiny.tokenizer().encode(words)
    assert not any("safetensors" in path for path in mirror.asked)
    jax.tree.map(np.testing.assert_array_equal, pretrained.params(config), tiny.params(config, scale=0.05))

    mirror.asked.clear()
    Pretrained.open("someone/bart").params(config)
    assert not mirror.asked


def test_a_failed_download_names_the_file_and_the_cause(mirror):
    mirror.refusal = 403
    (mirror.folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"could not be downloaded\. model\.safetensors: .*403 Forbidden"):
        Pretrained.open("someone/bart").params(tiny.spec().config)


@pytest.mark.parametrize("stored", ["v1/run/model", "trained"])
def test_a_saved_model_loads_by_its_hub_name_and_then_without_the_network(mirror, trained, stored):
    mirror.folder = trained / "model" if stored == "trained" else ROOT / "tests/formats" / stored
    expected = load_model(mirror.folder).params
    jax.tree.map(np.testing.assert_array_equal, load_model("someone/bart").params, expected)
    mirror.asked.clear()
    assert load_model("someone/bart").relations == tiny.RELATIONS and not mirror.asked


def test_commands_take_a_hub_name_unless_its_owner_is_a_folder_here(ceg, mirror, trained, tmp_path, monkeypatch):
    mirror.folder = trained / "model"
    monkeypatch.chdir(tmp_path)
    command = ["generate", "--model=someone/bart", "--story=Cy found a coin."]
    assert "Ending: He bought gum." in ceg(*command)[1]
    (tmp_path / "someone").mkdir()
    assert "no such folder" in ceg(*command)[2]


@pytest.mark.parametrize(
    ("change", "message"), [({"family": "this:Zen"}, "not one of our families"), ({"files": ["../x"]}, "is damaged")]
)
def test_a_model_on_the_hub_names_no_module_to_import_and_no_file_outside_itself(mirror, trained, change, message):
    description = json.loads((trained / "model" / "model.json").read_text())
    (mirror.folder / "model.json").write_text(json.dumps(description | change))
    with pytest.raises(UserError, match=message):
        load_model("someone/bart")


@pytest.mark.parametrize("name", ["models/brat", "./typo/model", "typo/model/", "here/brat", "a/b/c", "a b/c"])
def test_a_name_that_reads_as_a_path_is_never_sent_to_the_hub(ceg, mirror, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    for opening in (load_model, Pretrained.open):
        with pytest.raises(UserError, match="no such folder"):
            opening(name)
    assert "no such folder" in ceg("generate", f"--model={name}", "--story=Cy found a coin.")[2]
    assert not mirror.asked


def test_a_repository_that_exists_is_refused_for_what_it_lacks(mirror):
    with pytest.raises(UserError, match=r"someone/bart is not a saved model: it has no model\.json"):
        load_model("someone/bart")
    (mirror.folder / "model.safetensors").rename(mirror.folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"is a pickle, and is not read: transformers' save_pretrained converts it\.$"):
        Pretrained.open("someone/bart").params(tiny.spec().config)


def test_the_files_of_two_revisions_are_not_mixed(mirror):
    pretrained = Pretrained.open("someone/bart")
    mirror.commit = "b" * 40
    with pytest.raises(UserError, match=f"has changed on the hub .* someone/bart@{'a' * 40}"):
        pretrained.params(tiny.spec().config)


def test_a_run_records_the_revision_and_continues_on_it_once_the_hub_has_moved_on(
    ceg, mirror, world, tmp_path, monkeypatch
):
    def stages(plan, run, stop_after):
        (run.joint / "checkpoints" / "1").mkdir(parents=True, exist_ok=True)

    def launch(name):
        return ceg(*world.train_joint(tmp_path / "run", {"model.pretrained": name}))

    monkeypatch.setattr("ceg_jax.pipeline.experiment._run_stages", stages)
    assert launch("someone/bart")[0] == 0
    assert json.loads((tmp_path / "run/config.json").read_text())["revisions"] == {"model.pretrained": "a" * 40}
    mirror.folder, mirror.commit = tmp_path / "later", "b" * 40
    tiny.write_bart(mirror.folder, dropout=0.3)
    (tmp_path / "cache/models--someone--bart/refs/main").unlink()
    assert f"differ from those of someone/bart@{'a' * 40}" in launch("someone/bart")[2]
    assert launch(f"someone/bart@{'a' * 40}")[0] == 0
