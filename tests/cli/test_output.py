import re
import sys

import pytest

from gpuce.cli.output import print_table
from gpuce.cli.terminal import wrapped

HEADER = ["ID", "NAME", "NOTE"]
ROWS = [[1, "a-name-of-some-length", "a note that is too long to stand beside it"], [2, None, "short"]]


def table(capsys, monkeypatch, columns):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: columns is not None)
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("TERM", "xterm")
    print_table(HEADER, ROWS)
    return [re.sub(r"\x1b\[\d+m", "", line).rstrip() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("columns", [None, 80])
def test_a_row_is_one_line_in_a_pipe_and_where_it_fits(capsys, monkeypatch, columns):
    assert table(capsys, monkeypatch, columns) == [
        "ID  NAME                   NOTE",
        "1   a-name-of-some-length  a note that is too long to stand beside it",
        "2   -                      short",
    ]


def test_on_a_narrow_terminal_a_long_note_goes_beneath_its_row(capsys, monkeypatch):
    assert table(capsys, monkeypatch, 40)[1:] == [
        "1   a-name-of-some-length",
        "    a note that is too long to stand",
        "    beside it",
        "2   -                      short",
    ]


def test_wrapping_measures_wide_characters_and_keeps_a_count_with_its_word():
    assert wrapped("12 running, 1,300 waiting", 20) == ["12 running,", "1,300 waiting"]
    assert wrapped("a 日本語日本語", 5) == ["a", "日本", "語日", "本語"]
