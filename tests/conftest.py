"""Fixtures for every test."""

from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """Real data and the authors' numbers, which are not ours to pass on."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real data and the release's reference files, which the project does not ship")
    return folder
