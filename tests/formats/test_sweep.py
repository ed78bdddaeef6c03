import pytest

from gpuce.formats.sweep import combinations, parse_parameters, range_warnings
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
        ("[64,64],[128,128]", ["[64,64]", "[128,128]"]),
        ('{"a": "],", "b": (1, 2)},f(x,y)', ['{"a": "],", "b": (1, 2)}', "f(x,y)"]),
        ("""'a, b', ":-(",c""", ["'a, b'", '":-("', "c"]),
        ("a dog's toy,a cat's toy", ["a dog's toy", "a cat's toy"]),
        ("the dogs',the cats'", ["the dogs'", "the cats'"]),
        ("'90s,'80s", ["'90s", "'80s"]),
        ("[1\\,2", ["[1,2"]),
        ("\\(,b", ["\\(", "b"]),
        ("0.1, 0.01 ,1..2", ["0.1", "0.01", "1", "2"]),
        (" ", [" "]),
        ("1,2,", ["1", "2"]),
        (",--fast,,x", ["", "--fast", "", "x"]),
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
        (["a=[1,2],[3"], r"in a, a \[ has no partner.* write \\, for"),
        (["a=1,2)"], r"a \) has no partner"),
        (["a=(0,1]"], "has no partner"),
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


@pytest.mark.parametrize(
    ("value", "form"),
    [
        ("{1..3}", "1..3"),
        ("{0..10..5}", "0,5,10"),
        ("1-5", "1..5"),
        ("[01-12]", "01..12"),
        ("[1..5]", "1..5"),
        ("280:320:10", "280,290,300,310,320"),
        ("range(0,4)", "0..3"),
        ("0:999999999999:2", "0,2,4,6,8,10,12,14 and so on"),
    ],
)
def test_what_only_looks_like_a_range_stays_and_is_shown_the_right_form(value, form):
    assert parse_parameters([f"s={value}"]) == {"s": [value]}
    assert range_warnings([f"s={value}"]) == [f"param: s={value} is one value; for a range, write s={form}"]


@pytest.mark.parametrize(
    "given", ["1..5", "1e-3", "-1", "2024-01", "2024-01-31", "16:9", "cuda:0", ["1-5"], 7]
)
def test_other_values_get_no_warning(given):
    assert range_warnings({"s": given}) == []
