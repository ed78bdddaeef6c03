import pytest

from gpuce.formats.sweep import combinations, parse_parameters
from gpuce.model.errors import Refused
from gpuce.model.placeholders import expand


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("0.1,1e-3", ["0.1", "1e-3"]),
        ("-1..1,7", ["-1", "0", "1", "7"]),
        ("08..10", ["08", "09", "10"]),
        ("a\\,b,c=d", ["a,b", "c=d"]),
        ("../data,v1..v2", ["../data", "v1..v2"]),
        ([0.5, True, "1..3"], ["0.5", "true", "1..3"]),
    ],
)
def test_values(given, values):
    assert parse_parameters({"p": given}) == {"p": values}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["lr"], "NAME=VALUES"),
        (["lr="], "no values"),
        (["id=1"], "cannot be a parameter's name"),
        (["a=1", "a=2"], "given twice"),
        (["a=5..1"], "smaller number first"),
        (["a=0.1..0.5"], "list its values"),
        (["a=1..999999999999"], "at most 1,000,000"),
        ({"a": [[1]]}, "give text or a number"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(Refused, match=message):
        parse_parameters(given)


def test_only_known_names_are_replaced_and_only_once():
    template = "{a}{b} ${a} {c} {}"
    filled = [expand(template, params) for params in combinations({"a": ["{b}", "x"], "b": ["1", "\\2"]})]
    assert filled == [start + " ${a} {c} {}" for start in ("{b}1", "{b}\\2", "x1", "x\\2")]
