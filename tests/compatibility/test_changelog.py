"""What excuses a lost name. Too lax a rule would make the other tests here pass for anything."""

import pytest

from tests.compatibility import changelog

pytestmark = pytest.mark.slow

TEXT = """# Changelog

## Unreleased

### To upgrade

| If you | Then |
|---|---|
| use `--gone` | It is renamed to `--new`. |
| use `--changed` | It also exits with 1. |

## 0.1.0

### To upgrade

| If you | Then |
|---|---|
| use `--long-ago` | It is removed. |
"""


def test_only_a_row_of_the_newest_table_that_withdraws_a_name_excuses_it(tmp_path, monkeypatch):
    monkeypatch.setattr(changelog, "CHANGELOG", tmp_path / "CHANGELOG.md")
    changelog.CHANGELOG.write_text(TEXT)
    with pytest.raises(AssertionError, match=r"had --changed, --long-ago, --new\. "):
        changelog.assert_none_lost(["--gone", "--changed", "--new", "--long-ago"])
