import pytest

from cnn_raw.data.readers import cache


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty data folder, whose cache trusts files that were only just written."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("CNN_RAW_DATA", str(folder))
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    return folder
