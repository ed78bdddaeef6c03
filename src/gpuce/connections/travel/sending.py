"""Having a host make a private copy. Only the contents that it lacks are sent, and the manifest is among them."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpuce.api import copies
from gpuce.api.copies import FileParcel
from gpuce.connections.base import Connection
from gpuce.connections.travel import parcels
from gpuce.connections.travel.choosing import Luggage
from gpuce.model.errors import GpuceError, Refused
from gpuce.system.localtext import for_daemon
from gpuce.workspace.manifest import Manifest, open_plain, version_of

# The manifest is sent in parts of about so many files, of which an edit changes one.
_FILES_IN_A_PART = 256
# Two are for the manifest and the files. The rest are for contents that were spoilt or cleared away meanwhile.
_MOST_ROUNDS = 6


def make_copy(connection: Connection, copy: str, luggage: Luggage) -> None:
    """It takes one call if the host has every content, or has the copy already."""
    contents, name = _Contents(luggage), for_daemon(luggage.name)
    parcel = parcels.pack([], [])
    for _ in range(_MOST_ROUNDS):
        order: copies.CopyOrder = {"copy": copy, "name": name, "listing": list(contents.listing), **parcel}
        if not (missing := connection.call(copies.MAKE_COPY, order)["missing"]):
            return
        # The last parcel goes with the next order.
        for number, following in enumerate(contents.packed(missing)):
            if number:
                connection.call(copies.STORE_CONTENTS, parcel)
            parcel = following
    raise GpuceError(f"the host keeps lacking files of {name} that it has been sent; check its disk")


class _Contents:
    def __init__(self, luggage: Luggage) -> None:
        manifest, self._places = luggage.manifest, luggage.places
        self.listing = {hashlib.sha256(part).hexdigest(): part for part in _parts_of(manifest)}
        self._sizes = {content: len(part) for content, part in self.listing.items()}
        self._paths: dict[str, list[str]] = defaultdict(list)
        for path, version in manifest.items():
            if stat.S_ISREG(version.mode):
                self._paths[version.content].append(path)
                self._sizes[version.content] = version.size

    def packed(self, missing: Mapping[str, int]) -> Iterator[FileParcel]:
        if not all(held >= 0 and content in self._sizes for content, held in missing.items()):
            raise GpuceError("the host asks for a file that is not part of the project")
        # All are found before any is sent.
        sources = {content: self._source_of(content) for content in missing if content not in self.listing}
        for pieces in parcels.cut(
            (one, min(held, self._sizes[one]), self._sizes[one]) for one, held in missing.items()
        ):
            parts = (
                _read(sources[one], start, length) if one in sources else self.listing[one][start:][:length]
                for one, start, length, _ in pieces
            )
            yield parcels.pack(pieces, parts)

    def _source_of(self, content: str) -> str:
        for path in self._paths[content]:
            for place in self._places(path):
                with suppress(OSError):
                    if version_of(real := os.path.realpath(place)).content == content:
                        return real
        raise Refused(
            f"{self._paths[content][0]} has changed since the job was submitted, and no copy is left of it as it "
            "was; submit the job again"
        )


def _parts_of(manifest: Manifest) -> list[bytes]:
    count = 1 << (len(manifest) // _FILES_IN_A_PART).bit_length()
    parts: list[Manifest] = [{} for _ in range(count)]
    for path in sorted(manifest):
        parts[zlib.crc32(os.fsencode(path)) % count][path] = manifest[path]
    return [json.dumps(for_daemon(part), separators=(",", ":")).encode() for part in parts]


def _read(path: str, start: int, length: int) -> bytes:
    """If it has changed just now, the host notices and asks again."""
    with suppress(OSError), open(open_plain(path), "rb") as file:
        file.seek(start)
        return file.read(length)
    return b""
