import pytest

from gpuce.formats.envfile import parse_env_file
from gpuce.model.errors import Refused


def written(text):
    variables = parse_env_file(text, "file")
    return [one["name"] + "=" * bool(one["pieces"]) + "".join(one["pieces"]) for one in variables]


@pytest.mark.parametrize(
    ("line", "variable"),
    [
        ("A=1", "A=1"),
        ("  export A = two words  # why", "A=two words"),
        ("A=", "A="),
        ("A= # nothing", "A="),
        ("A=x#y=z", "A=x#y=z"),
        ("A=it's", "A=it's"),
        ("A=1 C=3", "A=1 C=3"),
        ("export A=-x -Dy=1", "A=-x -Dy=1"),
        ("export A=1 # C=3", "A=1"),
        ("A='a \\\" # b'", 'A=a \\" # b'),
        ('A="say \\"hi\\" C:\\new"', 'A=say "hi" C:\\new'),
        ('A="two\nlines"', "A=two\nlines"),
        ("export A", "A"),
    ],
)
def test_a_line(line, variable):
    assert written(f"# first\n\n{line}\nB=2") == [variable, "B=2"]


def test_a_line_that_starts_with_export_may_set_several():
    assert written("export A=1 B='x y' C= D=\"#\" # why\nE=5") == ["A=1", "B=x y", "C=", "D=#", "E=5"]


@pytest.mark.parametrize(
    ("value", "pieces"),
    [
        ("/x:$PATH", ["/x:", "$PATH", ""]),
        ('"${A}b \\$C"', ["", "${A}", "b $C"]),
        ("~/x:~", ["", "~", "/x:~"]),
        ("\\$A", ["$A"]),
        ("'$A ~'", ["$A ~"]),
        ("~ann pa$$word $1 $(id) `id` ${A:-b} $", ["~ann pa$$word $1 $(id) `id` ${A:-b} $"]),
    ],
)
def test_references(value, pieces):
    assert parse_env_file(f"\nV={value}", "f") == [{"name": "V", "pieces": pieces, "where": "f, line 2"}]


@pytest.mark.parametrize("line", ['A="hush', "A: hush", "=hush", "A='hush'more"])
def test_a_wrong_line_is_named_and_not_shown(line):
    with pytest.raises(Refused, match="file, line 2") as refusal:
        parse_env_file(f"B=2\n{line}\n", "file")
    assert "hush" not in str(refusal.value)
