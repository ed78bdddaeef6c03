"""Unix users."""

import pwd


def user_name(uid: int) -> str:
    """A uid with no passwd entry, as is usual in containers, is shown as its number."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
