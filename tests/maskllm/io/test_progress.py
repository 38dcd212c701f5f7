import sys

from maskllm.io import progress
from support.ray import wait_until


def test_silence_is_broken_on_a_line_of_its_own(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.1)
    shown = []
    with progress.never_silent():
        sys.stderr.write("a bar")
        wait_until(lambda: shown.append(capsys.readouterr().err) or "working" in "".join(shown), "a reminder")
    assert "".join(shown).startswith("a bar\nStill working, ")
