"""What the commands do differently for a person at a terminal of 80 columns."""

import os
from contextlib import suppress

import pytest

from gpuce.cli import main
from tests.support.terminal import lines_on_terminal


def test_a_sweeps_ids_are_a_range(gpuce):
    gpuce("drain", "local")
    sweep = "submit", "--gpus", 0, "--param", "n=1..3", "echo", "{n}"
    assert lines_on_terminal(gpuce, *sweep) == ["1-3"]
    assert gpuce(*sweep).stdout == "4\n5\n6\n"


def test_show_keeps_a_long_path_whole_and_why_has_the_warnings(gpuce, tmp_path):
    log = tmp_path / ("long" * 30)
    job = gpuce.submit("--gpus", 0, "--stdout", log, "--", "sh", "-c", 'echo 1 > "$GPUCE_RESULT"')
    gpuce("wait", job)
    assert ["stdout", str(log)] in [line.split() for line in lines_on_terminal(gpuce, "show", job)]
    assert "\n  warning: it has no result" in gpuce("why", job).stdout


@pytest.mark.parametrize("command", ["--help", "submit", "ls", "update", "why"])
def test_help_fits(command, monkeypatch, capsys):
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    monkeypatch.setattr(os, "get_terminal_size", lambda descriptor: os.terminal_size((80, 24)))
    with suppress(SystemExit):
        main([command, "--help"])
    assert 60 < max(map(len, capsys.readouterr().out.splitlines())) <= 80
