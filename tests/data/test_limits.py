"""The limits on a file's size count what it unpacks to."""

import gzip

import pyarrow.parquet
import pytest

from ceg_jax import UserError
from ceg_jax.data.stories import read_stories
from ceg_jax.data.streams import streamed_lines


@pytest.mark.parametrize("line", ["a b c d e\n", "\u00e9\u00e9\u00e9\u00e9e\n", " " * 9 + "\n"])
def test_a_gzipped_file_is_held_to_its_unpacked_bytes(tmp_path, monkeypatch, line):
    monkeypatch.setattr("ceg_jax.data.streams.MAX_STREAM_BYTES", 1000)
    (file := tmp_path / "vectors.txt.gz").write_bytes(gzip.compress(line.encode() * 100))
    list(streamed_lines(file))
    file.write_bytes(gzip.compress(line.encode() * 101))
    with pytest.raises(UserError, match="unpacks to more than the limit of 1,000 bytes"):
        list(streamed_lines(file))


def test_a_parquet_file_is_held_to_its_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("ceg_jax.data.limits.MAX_FILE_BYTES", 10_000)
    table = pyarrow.table({"text": ["Al ran. He fell. He got up. He ran on. He won."] * 1000})
    pyarrow.parquet.write_table(table, file := tmp_path / "stories.parquet")
    with pytest.raises(UserError, match="unpacks to more than the limit of 10,000 bytes"):
        read_stories(str(file)).split("all")
