"""Sharing a store between a gpuce that a laptop has installed on a host, and one that the user has installed there.

A daemon converts an older store, which the older gpuce can then no longer open. The laptop's gpuce comes unasked, so
it converts only a store that no other has served. Such a store has a note beside it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.system.interpreter import laptops_installation
from gpuce.system.storeformat import FORMAT, format_of

# In the folder of the laptop's installations, while `host add --migrate` runs.
CONSENT = "may-migrate"


def refuse_to_migrate(home: Home) -> None:
    """For before a call, which would start our daemon or have an older one make way for it."""
    if home.system or (root := laptops_installation()) is None:
        return
    found = format_of(home.store) or FORMAT
    if found < FORMAT and not any(map(os.path.exists, (_note(home, found), f"{root}/{CONSENT}"))):
        raise GpuceError(
            f"an older gpuce on {os.uname().nodename} uses the store in {home.base}, and could not open it once this "
            "one had converted it. Upgrade that gpuce and run `gpuce ls` with it, or convert the store all the same "
            "with `gpuce host add NAME DESTINATION --migrate`. No job is ended either way"
        )


@contextmanager
def noting_who_serves(home: Home) -> Iterator[None]:
    """Around the start of a daemon."""
    if laptops_installation() is None:
        with suppress(OSError):
            os.unlink(_note(home, FORMAT))
        yield
        return
    before = format_of(home.store)
    yield
    if before is None or before < FORMAT:
        with suppress(OSError):
            open(_note(home, FORMAT), "w").close()


def _note(home: Home, store_format: int) -> str:
    return f"{home.local}/laptops-format-{store_format}"
