"""The `pulsatrix` command, beside the library that PULSATRIX_LIBRARY names."""

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
