"""What a strand does with another end that breaks the rules."""

import pytest

from gpuce.system import frames
from gpuce.system.strands import PIECE, Braid

LAST_WORD = frames.pack(0, 0, b"{}")


def heard(*pieces):
    rest = iter(pieces)
    braid = Braid(lambda: next(rest, b""), lambda data: True)
    strand, delivered = braid.strand(1), bytearray()
    messages = list(braid.messages())
    strand.deliver_to(lambda data: delivered.extend(data) is None)
    braid.close()
    return messages, bytes(delivered)


def data(strand, body):
    return frames.pack(1, strand, body)


def test_frames_may_come_in_any_pieces_and_those_of_an_unknown_strand_are_dropped():
    stream = data(1, b"one") + data(2, b"two") + data(1, b"") + data(1, b"three") + LAST_WORD
    assert heard(*(bytes([byte]) for byte in stream)) == heard(stream) == ([{}], b"onethree")


@pytest.mark.parametrize(
    "nonsense",
    [
        [frames.pack(0, 0, b"{")],
        [data(2, bytes(9 << 20))],
        [data(1, bytes(PIECE))] * 100,
    ],
    ids=["no JSON", "a huge frame", "past the window"],
)
def test_nonsense_ends_the_stream_with_little_kept(nonsense):
    messages, delivered = heard(*nonsense, LAST_WORD)
    assert messages == [] and len(delivered) <= 10 * PIECE
