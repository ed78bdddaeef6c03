"""Lists of accounts, as the settings write them: users' names, and groups' names after an `@`."""

from __future__ import annotations

import grp
from collections.abc import Iterable
from contextlib import suppress

from gpuce.system import owners


def is_among(names: Iterable[str], uid: int) -> bool:
    user = owners.account(uid)
    for name in names:
        with suppress(KeyError):
            if name == user.name or (name.startswith("@") and grp.getgrnam(name[1:]).gr_gid in user.groups):
                return True
    return False
