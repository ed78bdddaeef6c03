import pytest

from gpuce.model.ids import to_ranges
from gpuce.model.units import format_duration, format_size, parse_duration, parse_size


def test_sizes():
    assert [parse_size(text) for text in ("24G", " 1.5 GiB", "512mb")] == [24 << 30, 3 << 29, 512 << 20]
    assert [format_size(size) for size in (24 << 30, 3 << 29, 512)] == ["24G", "1.5G", "0.5K"]


def test_durations():
    texts = "90s", "1h30m", "2 hours", "02:00:00", "2-00:00:00"
    assert [parse_duration(text) for text in texts] == [90, 5400, 7200, 7200, 172800]
    assert [format_duration(seconds) for seconds in (0.26, 59.6, 3900, 90000)] == [
        "0.3s",
        "1m",
        "1h05m",
        "1d01h",
    ]


@pytest.mark.parametrize("text", ["", 8, "-1G", "1,5G", "nanG", "10:00", "500ms", "9999999T", "4000d"])
@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_what_is_ambiguous_or_absurd_is_refused(parse, text):
    with pytest.raises(ValueError, match=repr(text)):
        parse(text)


def test_ids_become_ranges():
    assert to_ranges([7, 2, 1, 3, 3]) == ["1-3", "7"]
