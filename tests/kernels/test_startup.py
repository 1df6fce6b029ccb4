"""How many cores are counted."""

import loky
import pytest

from cnn_raw import startup
from cnn_raw.errors import UserError

count = startup.cores.__wrapped__


def test_a_quota_counts_unless_the_setting_overrides_it(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 3)
    monkeypatch.delenv("CNN_RAW_CORES", raising=False)
    assert count() == 3
    monkeypatch.setenv("CNN_RAW_CORES", "48")
    assert count() == 48


@pytest.mark.parametrize("setting", ["0", "-1", "1.5", "many", "99999"])
def test_a_setting_that_is_no_count_is_refused(setting, monkeypatch):
    monkeypatch.setenv("CNN_RAW_CORES", setting)
    with pytest.raises(UserError, match="CNN_RAW_CORES"):
        count()
