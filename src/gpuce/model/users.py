"""Unix users."""

import pwd
import time
from functools import lru_cache


def user_name(uid: int) -> str:
    """A uid with no passwd entry, as is usual in containers, is shown as its number."""
    return _look_up(uid, int(time.monotonic() // 60))


@lru_cache(maxsize=1024)
def _look_up(uid: int, minute: int) -> str:
    """At most once a minute, since it may go to a directory server."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
