"""Buckets for tests: one in memory, and a real S3 server on this machine."""

import io
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar

import fsspec

KEY, SECRET = "made-up-key", "made-up-secret"


class FakeBucket(fsspec.AbstractFileSystem):
    """Whole objects under flat keys. As in a real one, there are no folders, no renaming and no appending."""

    protocol = ("gs", "s3")
    objects: ClassVar[dict[str, bytes]] = {}
    fault = None  # called with the verb and the key before each request

    @classmethod
    def install(cls):
        cls.objects, cls.fault = {}, None
        for protocol in cls.protocol:
            fsspec.register_implementation(protocol, cls, clobber=True)
        return cls

    @classmethod
    def upload(cls, folder, key):
        files = filter(Path.is_file, folder.rglob("*"))
        cls.objects |= {f"{key}/{file.relative_to(folder).as_posix()}": file.read_bytes() for file in files}

    def _request(self, verb, path):
        key = self._strip_protocol(path)
        if FakeBucket.fault:
            FakeBucket.fault(verb, key)
        return key

    def find(self, path, **_):
        key = self._request("list", path)
        return sorted(name for name in self.objects if name == key or name.startswith(f"{key}/"))

    def info(self, path, **_):
        key = self._strip_protocol(path)
        if not self.find(key):
            raise FileNotFoundError(key)
        return {
            "name": key,
            "size": len(self.objects.get(key, b"")),
            "type": ("directory", "file")[key in self.objects],
        }

    def exists(self, path, **_):
        return bool(self.find(path))

    def ls(self, path, detail=True, **_):
        depth = self.info(path)["name"].count("/") + 2
        names = sorted({"/".join(name.split("/")[:depth]) for name in self.find(path)})
        return list(map(self.info, names)) if detail else names

    def _open(self, path, mode="rb", **_):
        assert mode == "rb"
        if (key := self._request("get", path)) not in self.objects:
            raise FileNotFoundError(key)
        return io.BytesIO(self.objects[key])

    def pipe_file(self, path, value, **_):
        self.objects[self._request("put", path)] = value

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def get_file(self, rpath, lpath, **_):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))

    def rm_file(self, path):
        self.objects.pop(self._request("delete", path), None)

    def cat_file(self, path, start=None, end=None, **_):
        return self._open(path).read()[start:end]


def client_environment(port):
    """Sends an S3 client to a port of this machine, and keeps it from every other source of keys and addresses."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "FSSPEC_")) and not name.lower().endswith("_proxy")
    }
    return inherited | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


@contextmanager
def seaweedfs(folder, bucket):
    """Yields the port of an S3 server that has this bucket, and a client of it."""
    import s3fs

    weed = shutil.which("weed")
    assert weed, "SeaweedFS is not on the PATH. `make test-buckets` installs it."
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    services = [f"{name}.port{kind}" for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in services
        }
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 16,
        "s3": "true",
        "s3.config": folder / "keys.json",
        "s3.port.iceberg": 0,
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
    }
    port, log = ports["s3.port"], folder / "server.log"
    command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, env=client_environment(port))
    try:
        deadline = time.monotonic() + 90
        while not _listens(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        client = s3fs.S3FileSystem(
            endpoint_url=f"http://127.0.0.1:{port}",
            key=KEY,
            secret=SECRET,
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"proxies": {}},
            use_listings_cache=False,
        )
        client.mkdir(bucket)
        yield port, client
    finally:
        server.kill()
        server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
