"""The agent's calls for files: making a submission's private copy of its project, and reading what jobs wrote there.

Contents are named by their SHA-256. Every call is safe to repeat. The two ends may be of different releases, so keys
are only ever added.
"""

from typing import Annotated, TypedDict

from gpuce.api.calls import Call
from gpuce.api.parameters import Parameter

COPY_NAME = r"^[0-9a-f]{12,64}$"


class FileParcel(TypedDict):
    # For each piece: a content or a path, an offset, a length, and the size of the whole.
    pieces: list[tuple[str, int, int, int]]
    # Their bytes, one after another.
    data: bytes


class OneCopy(TypedDict):
    copy: Annotated[str, Parameter(pattern=COPY_NAME)]


class CopyOrder(OneCopy, FileParcel):
    # That of the project's own folder.
    name: str
    # The contents that together are its manifest.
    listing: list[str]


class MissingContents(TypedDict):
    # For each that the host needs, how many of its bytes it has. If there are none, the copy is there.
    missing: dict[str, int]


class WrittenParams(OneCopy):
    after: str


class WrittenFile(TypedDict):
    path: str
    mode: int
    size: int
    content: str
    # Its modification time, in nanoseconds.
    written: int


class WrittenPage(TypedDict):
    files: list[WrittenFile]
    # Some of what is new and does not travel, such as links, and of what cannot be read.
    left: list[str]
    unreadable: list[str]
    next: str | None


class WrittenPieces(OneCopy):
    pieces: list[tuple[str, int, int, int]]


STORE_CONTENTS = Call[FileParcel, None]("store_contents", "Keep contents for copies that will be made.")
MAKE_COPY = Call[CopyOrder, MissingContents](
    "make_copy", "Keep some last contents, and make a copy unless it is there or others are missing."
)
LIST_WRITTEN = Call[WrittenParams, WrittenPage](
    "list_written", "A page of a copy's new and changed files, in the order of their paths."
)
READ_WRITTEN = Call[WrittenPieces, FileParcel](
    "read_written", "Pieces of them. What a file no longer has is given as zeros."
)
DISCARD_COPY = Call[OneCopy, str | None](
    "discard_copy",
    "Delete a copy, if it is there. What cannot travel is kept, in the folder that is returned.",
)
