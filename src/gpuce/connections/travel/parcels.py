"""Files cut and joined into parcels, so that many small ones share a call and a large one does not hold up the link."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpuce.api.copies import FileParcel
from gpuce.model.errors import GpuceError

# A name, an offset, a length, and the size of the whole.
Piece = tuple[str, int, int, int]

PARCEL_BYTES = 4 << 20
_MOST_PIECES = 2000


def cut(files: Iterable[tuple[str, int, int]]) -> Iterator[list[Piece]]:
    """Each is a name, the offset to start from, and its size. Even an empty one has a piece."""
    pieces: list[Piece] = []
    room = PARCEL_BYTES
    for name, offset, size in files:
        while True:
            length = min(size - offset, room)
            pieces.append((name, offset, length, size))
            offset, room = offset + length, room - length
            if not room or len(pieces) == _MOST_PIECES:
                yield pieces
                pieces, room = [], PARCEL_BYTES
            if offset == size:
                break
    if pieces:
        yield pieces


def pack(pieces: list[Piece], parts: Iterable[bytes]) -> FileParcel:
    """A part that has turned out short is filled up, and its file's hash then tells."""
    data = b"".join(part.ljust(piece[2], b"\0") for piece, part in zip(pieces, parts, strict=True))
    return {"pieces": pieces, "data": data}


def unpack(pieces: list[Piece], data: bytes) -> Iterator[tuple[Piece, bytes]]:
    if len(data) != sum(piece[2] for piece in pieces):
        raise GpuceError("a parcel of files has arrived with the wrong length")
    start = 0
    for piece in pieces:
        yield piece, data[start : (start := start + piece[2])]
