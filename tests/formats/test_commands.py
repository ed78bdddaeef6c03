import pytest

from gpuce.formats.commands import parse_commands
from gpuce.formats.shell import ends_in_background


@pytest.mark.parametrize(
    ("text", "commands"),
    [
        ("# two\n\n  a 1 \n\nb", ["a 1", "b"]),
        ("a \\\n  1 \\ \n  2\nb\n", ["a \\\n  1 \\\n  2", "b"]),
        ("a \\\n  # 1 \\\n  2\nb", ["a \\\n  2", "b"]),
        ("a \\\n\nb \\\n# c\nd \\", ["a", "b", "d"]),
        ("a \\\\\nb", ["a \\\\", "b"]),
        ("a # C:\\\nb", ["a # C:\\", "b"]),
        ("# a \\\nb", ["b"]),
    ],
)
def test_lines(text, commands):
    assert parse_commands(text) == commands


@pytest.mark.parametrize(
    "line", ["a &", "a&", "a >log 2>&1 & # it's long", "a & b &\n", "a '#' x#y &", "{ a; } &"]
)
def test_a_line_that_ends_in_the_background(line):
    assert ends_in_background(line)


@pytest.mark.parametrize(
    "line", ["a & b", "a \\&", "a '&'", 'a "\\" &"', "a # b &", "a &&", "a &> log", "a 2>&"]
)
def test_a_line_that_does_not(line):
    assert not ends_in_background(line)
