"""Progress bars."""

import sys
from types import SimpleNamespace

import pytest

from torchtitan_ext.machine import progress


@pytest.fixture
def work(monkeypatch):
    """Goes through 40 items on a clock of its own, and checks that each arrives once."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.delenv("RANK", raising=False)

    def work(seconds_each, wrap=list):
        seen = []
        for item in progress.track(wrap(range(40)), "Loading [weights]"):
            clock.now += seconds_each
            seen.append(item)
        assert seen == list(range(40))

    return work


def test_quick_work_and_other_ranks_show_nothing(work, capsys, monkeypatch):
    work(0.01)
    monkeypatch.setenv("RANK", "1")
    work(1)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("wrap", "counts"), [(list, ["1/40 (2%)", "16/40 (40%)", "31/40 (78%)", "40/40 (100%)"]), (iter, [1, 16, 31])]
)
def test_a_log_gets_a_line_now_and_then(work, capsys, wrap, counts):
    work(1, wrap)
    assert capsys.readouterr() == ("", "".join(f"Loading [weights]: {count}\n" for count in counts))


def test_a_terminal_gets_a_bar(work, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work(1)
    out, err = capsys.readouterr()
    assert not out
    assert all(part in err for part in ("Loading [weights]", "━", "40/40"))
