import codecs

import pytest

from gpuce.formats.text import content_lines, decode
from gpuce.model.errors import Refused

TEXT = "# café\n\necho one\n  echo two  \n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_is_the_same_however_it_was_saved(encoding, ending):
    text = decode(TEXT.replace("\n", ending).encode(encoding), "file")
    assert text == TEXT
    assert content_lines(text) == [(3, "echo one"), (4, "echo two")]


def test_bytes_that_are_not_utf8_are_kept():
    assert decode(b"caf\xe9", "file").encode(errors="surrogateescape") == b"caf\xe9"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x7fELF\0", "not a text file"),
        (codecs.BOM_UTF16_LE + b"a", "damaged"),
        (b"#" * (1 << 20 | 1), "1 MiB"),
    ],
    ids=["binary", "cut", "large"],
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(Refused, match=message):
        decode(data, "file", 1 << 20)
