"""CEG_TEST_DATA names the folder of real data."""

import pytest

from tests.conftest import RealData, real_data_folder


def test_the_variable_names_the_folder_and_a_missing_file_skips(tmp_path, monkeypatch):
    (tmp_path / "here.csv").touch()
    monkeypatch.setenv("CEG_TEST_DATA", str(tmp_path))
    assert RealData(real_data_folder()) / "here.csv" == tmp_path / "here.csv"
    with pytest.raises(pytest.skip.Exception, match=r"needs absent\.csv"):
        RealData(real_data_folder()) / "absent.csv"


def test_a_mistyped_folder_fails_rather_than_skipping_everything(tmp_path, monkeypatch):
    monkeypatch.setenv("CEG_TEST_DATA", str(tmp_path / "typo"))
    with pytest.raises(pytest.UsageError, match="not a folder"):
        real_data_folder()
