"""What a grid job has beyond a command: a folder of its own, and files that come and go."""

from __future__ import annotations

from msgspec import Struct


class Sandbox(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass
