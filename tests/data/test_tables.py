import csv
import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ceg_jax.data import limits
from ceg_jax.data.tables import read_table
from ceg_jax.errors import UserError

SAME_TABLE = {
    "clean": 'name,said\nAda,"Well, hi."\nBo,NA\n',
    "byte-order mark": '\ufeffname,said\nAda,"Well, hi."\nBo,NA\n',
    "CRLF": 'name,said\r\nAda,"Well, hi."\r\nBo,NA\r\n',
    "CR and no last line end": 'name,said\rAda,"Well, hi."\rBo,NA',
    "semicolons": "name;said\nAda;Well, hi.\nBo;NA\n",
    "tabs": "name\tsaid\nAda\tWell, hi.\nBo\tNA\n",
    "empty rows": '\nname,said\n,\nAda,"Well, hi."\n\nBo,NA\n , \n',
    "quoted line break": 'name,said\nAda,"Well, \r\n hi."\nBo,"NA\n"\n',
    "no-break space": 'name,said\nAda,"Well,\xa0hi."\nBo,NA\n',
    "title": '"Sayings" of 1984, by name\n\nname;said\nAda;Well, hi.\nBo;NA\n',
    "header spelling": ' NAME ,S_aid\nAda,"Well, hi."\nBo,NA\n',
    "extra and reordered columns": ',said,note,name\n0,"Well, hi.",x,Ada\n1,NA,,Bo\n',
    "space after commas": 'name, said\nAda, "Well, hi."\nBo, NA\n',
    "trailing delimiters": 'name,said\nAda,"Well, hi.",\nBo,NA,\n',
    "two files joined": '\ufeffname,said\nAda,"Well, hi."\n\ufeffname,said\nBo,NA\n',
}


def read(folder, content):
    path = folder / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row["name"], row["said"]) for row in read_table(path, ["name", "said"])]


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAME_TABLE[form]) == [("Ada", "Well, hi."), ("Bo", "NA")]


@pytest.mark.parametrize("text", ["null", "1984", "007", "</s>", "{x}", "🙂", "[red]", "two  spaces", "it\u2019s"])
def test_text_stays_text(tmp_path, text):
    assert read(tmp_path, f"name,said\nAda,{text}\n") == [("Ada", text)]


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text('Title\nname\n"two\nlines"\n\nBo\n')
    assert [row.origin for row in read_table(path, ["name"])] == [f"{path}, row 3", f"{path}, row 5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,sayd\nAda,Hi\n", "row 1: the header lacks said. It has: 'name', 'sayd'"),
        ("", "the header lacks name, said"),
        ("name,said\nAda,Hi\nBo\n", "row 3: the row is short"),
        ("name,said\nAda,Well, hi\n", "row 2: .* double quotes"),
        ("name,said,note\nAda,Hi,\nBo,Well, hi,\n", "row 3: .* double quotes"),
        ('name,said\nAda,"Hi\nBo,Bye\n', "row 2: a cell is wrongly quoted"),
        ("name,said,Said\nAda,Hi,Bye\n", "more than one column is named said"),
    ],
)
def test_a_broken_table_is_refused_with_its_row_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=f"table.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_with_how_to_save_it(tmp_path, encoding):
    with pytest.raises(UserError, match=r"table\.csv is not UTF-8.*CSV UTF-8"):
        read(tmp_path, "name,said\nZoë,Hi\n".encode(encoding))


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 2: the line is over the limit"):
        read(tmp_path, "name,said\n" + "x" * (limits.MAX_LINE_CHARACTERS + 1))


def test_a_huge_file_is_refused_by_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    with pytest.raises(UserError, match="has 17 bytes, and the limit is 10"):
        read(tmp_path, "name,said\nAda,Hi\n")


def test_only_a_plain_file_is_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "is a pipe"), (".", "is a folder"), ("absent.csv", "no such file")]:
        with pytest.raises(UserError, match=cause):
            list(read_table(tmp_path / name, ["name"]))


CELL = st.text("ab ,;\t\"'é🙂", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(CELL, CELL), max_size=5), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_whatever_csv_writes_is_read_back(tmp_path_factory, rows, delimiter, line_end):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_end).writerows([("name", "said"), *rows])
    assert read(tmp_path_factory.mktemp("table"), text.getvalue()) == rows
