import pytest

from gpuce.formats.envfile import parse_env_file
from gpuce.model.errors import Refused


@pytest.mark.parametrize(
    ("line", "variable"),
    [
        ("A=1", "A=1"),
        ("  export A = two words  # why", "A=two words"),
        ("A=", "A="),
        ("A= # nothing", "A="),
        ("A=x#y=z", "A=x#y=z"),
        ("A=it's", "A=it's"),
        ("A=$HOME", "A=$HOME"),
        ("A='a \\\" # b'", 'A=a \\" # b'),
        ('A="say \\"hi\\" C:\\new"', 'A=say "hi" C:\\new'),
        ('A="two\nlines"', "A=two\nlines"),
        ("export A", "A"),
    ],
)
def test_a_line(line, variable):
    assert parse_env_file(f"# first\n\n{line}\nB=2", "file") == [variable, "B=2"]


@pytest.mark.parametrize("line", ['A="hush', "A: hush", "=hush", "A='hush'more"])
def test_a_wrong_line_is_named_and_not_shown(line):
    with pytest.raises(Refused, match="file, line 2") as refusal:
        parse_env_file(f"B=2\n{line}\n", "file")
    assert "hush" not in str(refusal.value)
