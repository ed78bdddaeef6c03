"""A log that several jobs of a sweep write to. The first of them to start empties it, and no other does."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os

from gpuce.model.attempt import Order


def empty_once(order: Order) -> None:
    """Each job calls this before it writes. It returns once the logs have been emptied, by whichever job."""
    for path in order.get("shared_logs", ()):
        name = hashlib.sha256(os.fsencode(os.path.normpath(path))).hexdigest()[:24]
        mark = os.open(f"{os.path.dirname(order['context'])}/emptied.{name}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if os.fstat(mark).st_size:
                continue
            _lock(mark)
            if not os.fstat(mark).st_size:
                if os.path.isfile(path):
                    os.truncate(path, 0)
                # A size, unlike content, can be recorded on a full disk.
                os.ftruncate(mark, 1)
        finally:
            os.close(mark)


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        # Some cluster file systems are mounted without locks. The mark alone must do there.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
