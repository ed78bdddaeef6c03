import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.formats.table import as_table, parse_table
from gpuce.formats.text import decode
from gpuce.model.errors import Refused

PLAIN = "model,lr\nvit,0.10\n007,1e-3\n"


def read(content):
    return parse_table(decode(content if isinstance(content, bytes) else content.encode(), "t.csv"), "t.csv")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace(",", ";").replace("\n", "\r"),
        "sep=|\n" + PLAIN.replace(",", "|"),
        '"SEP=;"\r\n' + PLAIN.replace(",", ";"),
        "\n,,,\nmodel,lr,,\nvit,0.10,,\n,,,\n \n007,1e-3\n,,,\n\n",
        ' model , "lr" \n"vit" , 0.10  \n007   ,"1e-3"',
        ",model,lr\n0,vit,0.10\n1,007,1e-3,\n",
    ],
)
def test_a_table_is_the_same_however_it_was_saved(content):
    assert read(content) == {"model": ["vit", "007"], "lr": ["0.10", "1e-3"]}


@pytest.mark.parametrize(
    ("content", "table"),
    [
        ("lr;size (w,h)\n0,1;3,4\n", {"lr": ["0,1"], "size (w,h)": ["3,4"]}),
        ("lr,note; short\n1,a\n", {"lr": ["1"], "note; short": ["a"]}),
        ('"a;b",c\n1;2,3\n', {"a;b": ["1;2"], "c": ["3"]}),
        ('lr\n0,1\n"a, b"\nc;d\te\n', {"lr": ["0,1", "a, b", "c;d\te"]}),
        ('"batch\nsize",b\n" x , ""y""\n",\n', {"batch size": [' x , "y"\n'], "b": [""]}),
        ('a,b\n5" disk ,"x ,y"\n', {"a": ['5" disk'], "b": ["x ,y"]}),
        ('a\tb\n\t{"k": 1..5}\n', {"a": [""], "b": ['{"k": 1..5}']}),
    ],
)
def test_values_stay_as_they_were_typed(content, table):
    assert read(content) == table


@given(
    st.lists(st.lists(st.text(' ,;\t"\na', max_size=5), min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_whatever_is_written_in_quotes_is_read_back(rows, separator):
    rows = [["x" + first, second] for first, second in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([["one", "two"], *rows])
    assert [list(row) for row in zip(*read(text.getvalue()).values(), strict=True)] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n"1\n1",2\n\n3\n', "line 5: this row has 1 value, and the header has 2 columns"),
        ("sep=,\na,b\n0,1,2\n", "line 3: .* double quotes if it holds commas"),
        ("a;b\n1,2\n", "line 2: .* with semicolons between"),
        ("a,b, a\n1,2,3\n", "line 1: the header has the column 'a' twice"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3: this is the header again"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3: a quote"),
        ('a,b\n"1"1,2\n', "line 2: a quote"),
        pytest.param("a\n" + "x" * 200_000, "line 2: .*128 KiB", id="long"),
        ("a,b\n,\n", "has no jobs"),
        ("", "has no jobs"),
        ("a\ncafé\n".encode("cp1252"), "line 2: .* save the file as UTF-8"),
        (b"PK\x03\x04\x14\x00", "Excel workbook .* save it as CSV"),
    ],
)
def test_a_fault_is_named_with_its_line(content, message):
    with pytest.raises(Refused, match=f"^t.csv.*{message}"):
        read(content)


def test_a_table_past_a_limit_is_refused_without_reading_the_rest():
    with pytest.raises(Refused, match="at most 1,000,000 jobs"):
        read("a\n" + "1\n" * 1_000_001 + '"')
    with pytest.raises(Refused, match="at most 2,000,000 values"):
        read(",".join(map(str, range(1000))) + "\n" + ("1," * 1000 + "\n") * 2001 + '"')


def test_a_program_gives_rows_or_columns():
    table = {"a": ["1", "0.5"], "b": ["true", "x,y"]}
    assert as_table([{"a": 1, "b": True}, {"b": "x,y", "a": 0.5}]) == table == as_table(table)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ({}, "at least one"),
        ([{"a": 1}, {"a": 1, "b": 2}], "rows 1 and 2 has 'b'"),
        ([{"a": 1}, [1]], "row 2"),
        ([{"a": None}], "in the column 'a', None"),
        ([{1: 1}], "1 cannot be a column's name"),
        ({"a": [1], "b": [1, 2]}, "the same number of values"),
        ({"a": "1..5"}, "rows such as"),
    ],
)
def test_wrong_rows_are_refused(rows, message):
    with pytest.raises(Refused, match=message):
        as_table(rows)
