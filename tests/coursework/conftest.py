import pytest

from tests.command import tracer


@pytest.fixture
def command(tmp_path, monkeypatch):
    """tracer, run in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    return tracer
