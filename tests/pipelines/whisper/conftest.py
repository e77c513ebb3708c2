import pytest

from tests.support.whisper import Script


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)
