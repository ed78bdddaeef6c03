"""What a submission that repeats a key must have in common with the first."""

from __future__ import annotations

import hashlib
import json

from gpuce.daemon.request import Request
from gpuce.formats.commas import split_at_every_comma
from gpuce.formats.sweep import parse_parameters
from gpuce.model.job import Principal, Submission


def key_of(owner: Principal, word: str) -> str:
    return _digest([owner.uid, owner.subject, word])


def fingerprint(key: str, request: Request) -> str:
    return _digest([key, list(request.identity.values())])


def repeats(request: Request, key: str, first: Submission, stored: str) -> bool:
    if stored == fingerprint(key, request):
        return True
    if first.edition > 1:
        return False
    # The stored fingerprint is of what the first edition made of the same words.
    parameters = parse_parameters(request.typed_parameters, split=split_at_every_comma)
    lines = request.lines and [part.strip() for line in request.lines for part in line.split("\n")]
    return stored == _digest(
        [key, list((request.identity | {"parameters": parameters, "lines": lines}).values())]
    )


def _digest(value: object) -> str:
    """A piece at a time, since encoding a million lines in one go would keep the interpreter from the loop."""
    digest = hashlib.sha256()
    for piece in json.JSONEncoder(sort_keys=True).iterencode(value):
        digest.update(piece.encode())
    return digest.hexdigest()[:32]
