"""The ClassAd reader, with HTCondor's own as the oracle. GPUCE_FUZZ=N tries N fresh examples of each property."""

import contextlib
import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.formats.classad import MAX_CHARACTERS, format_ad, parse_ad, parse_expression
from gpuce.formats.expressions import Record, Undefined
from gpuce.model.errors import Refused
from tests.support.fuzz import damaged, examples

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20)


@pytest.fixture(scope="module")
def oracle():
    return pytest.importorskip("classad2")


def value_of(expression):
    return Record(parse_ad(f'[ n = 3; s = "Ab"; r = [ x = n + 1 ]; v = {expression} ]')).get("v")


def joined(parts, *signs):
    return st.tuples(parts, st.sampled_from(signs), parts).map(" ".join)


NUMBERS = st.recursive(
    st.integers(0, 50).map(str)
    | st.sampled_from(["2.5", "1e2", "N", "r.x", "size(s)", "{4, 5}[1]", "nothing"]),
    lambda inner: joined(inner, *"+-*/%") | inner.map("({})".format) | inner.map("- {}".format),
    max_leaves=8,
)
STRINGS = st.recursive(
    st.sampled_from(['"a"', '"A"', '"b c"', '""', "s", r'"\"\\\t\101\&"']),
    lambda inner: joined(inner, ",").map("strcat({}, 7)".format) | inner.map("toUpper({})".format),
    max_leaves=3,
)
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "is", "ISNT", "=?=", "=!=")
TRUTHS = st.recursive(
    st.sampled_from(
        ["true", "FALSE", "undefined", "isUndefined(q)", 'member("ab", {1, s})', "Member(2, {n})"]
    )
    | joined(NUMBERS, *COMPARISONS)
    | joined(STRINGS, *COMPARISONS),
    lambda inner: joined(inner, "&&", "||") | inner.map("!({})".format) | inner.map("({})".format),
    max_leaves=5,
)
CHOICES = st.builds(
    str.format, st.sampled_from(["{} ? {} : {}", "ifThenElse({}, {}, {})"]), TRUTHS, NUMBERS, STRINGS
)


@pytest.mark.slow
@examples(400)
@given(NUMBERS | STRINGS | TRUTHS | CHOICES)
def test_expressions_mean_what_they_mean_to_htcondor(oracle, expression):
    expected = oracle.ClassAd(f'[ n = 3; s = "Ab"; r = [ x = n + 1 ]; v = {expression} ]').eval("v")
    try:
        value = value_of(expression)
    except ValueError as error:
        # HTCondor carries these onwards as values, where we stop at once. The next test compares them.
        assert str(error) in ("it divides by zero", "% needs whole numbers")
        return
    if isinstance(value, Undefined):
        assert expected is oracle.Value.Undefined
    else:
        assert (value, type(value)) == (expected, type(expected))


def test_a_division_has_no_value_only_where_htcondors_has_none(oracle):
    operands = ["0", "7", "-7", "2", "-2", "0.0", "2.5", "-2.5", "nothing"]
    for expression in map(" ".join, itertools.product(operands, "/%", operands)):
        expected = oracle.ClassAd(f"[ v = {expression} ]").eval("v")
        if expected is oracle.Value.Error or (isinstance(expected, float) and not math.isfinite(expected)):
            with pytest.raises(ValueError, match=r"divides by zero|needs whole numbers"):
                value_of(expression)
        elif expected is oracle.Value.Undefined:
            assert isinstance(value_of(expression), Undefined)
        else:
            assert repr(value_of(expression)) == repr(expected)


@pytest.mark.slow
@examples(200)
@given(
    st.dictionaries(st.from_regex(r"x[a-z0-9_]{0,5}", fullmatch=True), TEXTS | st.integers(-(2**62), 2**62))
)
def test_ads_pass_between_us_and_htcondor_unchanged(oracle, attributes):
    assert dict(oracle.ClassAd(format_ad(attributes))) == attributes
    for text in format_ad(attributes), repr(oracle.ClassAd(attributes)):
        record = Record(parse_ad(text))
        assert {name: record.get(name) for name in record.names} == attributes


@examples(300)
@given(damaged('[ a = {1, "x", [b = a]}; /* c */ d = !e.f[0] ? strcat("\\"", 2.5) : -1 % 2 is g || h; ]'))
def test_damaged_text_has_a_value_or_a_reason(text):
    with contextlib.suppress(Refused):
        record = Record(parse_ad(text))
        for name in record.names:
            with contextlib.suppress(ValueError):
                assert isinstance(record.get(name), str | int | float | list | Record | Undefined)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 1\nb = 2", "line 2, column 1: unexpected 'b'; expected `;`"),
        ('[ a = {"x" "y"} ]', "line 1, column 12: unexpected '\"'; expected `,` or `}`"),
        ("[ a = 1;\n", "line 1, column 9: unexpected end"),
        ("[ a = 1 ] b = 2", "line 1, column 11: unexpected 'b'"),
        ("a = ;", "line 1, column 5: unexpected ';'; expected a value"),
        ("a = 010", "line 1, column 6: unexpected '10'"),
        ("a = 'x'", "line 1, column 5: text goes in double quotes"),
        ("a = \u201cx\u201d;", "line 1, column 5: this is a typographic quote"),
        ('a = "x\u201d;\nb = "y";', "line 1, column 7: this is a typographic quote"),
        ('a = "x;\nb = "y";', "line 1, column 5: this string is not closed"),
        ('a = 1;\nb = "y;', "line 2, column 5: this string is not closed"),
        ("a = 1; /* b", "line 1, column 8: this comment is not closed"),
        pytest.param(
            "a = " + "{" * 100_000, "column 37: brackets nest deeper than the limit of 32", id="deep"
        ),
        pytest.param(" " * (MAX_CHARACTERS + 1), "longer than the limit of 256 KiB", id="long"),
    ],
)
def test_a_syntax_error_names_its_place_and_cause(text, message):
    with pytest.raises(Refused) as refusal:
        parse_ad(text)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = b; b = a", "refers to itself"),
        pytest.param("a = " + "-" * 5000 + "1", "limit of 100", id="signs"),
        pytest.param("a = " + "9" * 5000, "too large", id="digits"),
        ("a = 1e999", "too large"),
        ("a = 1 / 0", "divides by zero"),
        ("a = random(3)", r"random\(\)"),
        pytest.param(
            'a = b40; b0 = "x";' + "".join(f"b{n + 1} = b{n} + b{n};" for n in range(40)),
            "longer",
            id="doubling",
        ),
    ],
)
def test_an_expression_with_no_value_says_why(text, message):
    with pytest.raises(ValueError, match=message):
        Record(parse_ad(text)).get("a")


def test_a_long_chain_is_not_deep():
    assert Record(parse_ad("")).evaluate(parse_expression(" + ".join("1" * 2000))) == 2000
