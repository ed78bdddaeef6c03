import codecs
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.formats.commands import parse_commands
from gpuce.formats.text import BLOCK_BYTES, decode, split_lines, text_blocks
from gpuce.model.errors import Refused

TEXT = "# café \U0001f680\n\necho one\n  echo two  \n"
SAVED = {
    "utf-8": lambda text: text.encode(),
    "utf-8-marked": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
ENDINGS = ["\n", "\r\n", "\r", "\r\r\n"]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("encoding", SAVED)
def test_text_is_the_same_however_it_was_saved(encoding, ending):
    text = decode(SAVED[encoding](TEXT.replace("\n", ending)), "file")
    assert text == TEXT
    assert parse_commands(text) == ["echo one", "echo two"]
    assert decode(SAVED[encoding](TEXT.strip().replace("\n", ending)), "file") == TEXT.strip()
    assert decode(SAVED[encoding](""), "file") == ""


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("encoding", SAVED)
def test_a_block_may_end_within_a_character_or_a_line_end(encoding, ending):
    width = 2 if "16" in encoding else 1
    for short in range(24):
        text = "a\n" + "x" * (BLOCK_BYTES // width - short) + "é\U0001f680\n\nb\n"
        assert decode(SAVED[encoding](text.replace("\n", ending)), "file") == text


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("inner", "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")
def test_only_a_line_end_ends_a_line(inner, ending):
    lines = [f"echo 'a{inner}b'", "echo c"]
    text = decode("".join(line + ending for line in lines).encode(), "file")
    assert split_lines(text) == lines
    assert parse_commands(text) == lines


def test_a_cr_that_lost_its_line_feed_at_the_end_of_a_file_is_a_line_end():
    assert split_lines(decode(b"a\r\nb\r", "file")) == ["a", "b"]
    assert split_lines(decode(b"a\r", "file")) == ["a"]


def test_empty_lines_count_and_an_empty_file_has_none():
    assert (split_lines("\na\n\n"), split_lines("a"), split_lines("")) == (["", "a", ""], ["a"], [])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\n\ncaf\xe9\n", "file, line 3: it is in another encoding, or is damaged; save the file as UTF-8"),
        (b"a\r\rcaf\xe9\r", "file, line 3: "),
        (b"a\n" * BLOCK_BYTES + b"\x93", f"file, line {BLOCK_BYTES + 1}: "),
        (b"\x7fELF\0", "file, line 1: .* not a text file"),
        ("a\n".encode("utf-16-le"), "UTF-16 without a byte-order mark; save the file as UTF-8"),
        ("a\n".encode("utf-32"), "save the file as UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "file, line 2: .* damaged"),
        (b"#" * (1 << 20 | 1), "1 MiB"),
    ],
    ids=["latin-1", "cr", "late", "binary", "unmarked", "utf-32", "cut", "large"],
)
def test_what_is_not_text_is_refused_with_its_line(data, message):
    with pytest.raises(Refused, match=message):
        decode(data, "file", 1 << 20)


@given(st.binary().filter(lambda data: data[:1] not in b"\xef\xfe\xff" and b"\r" not in data))
def test_a_stream_keeps_the_bytes_that_make_no_character(data):
    assert "".join(text_blocks(io.BytesIO(data))).encode(errors="surrogateescape") == data
