"""Files that hang must not use up the daemon's threads."""

import asyncio
import os
import threading

from gpuce.daemon.ownersfiles import OwnersFiles


def test_reads_that_hang_keep_only_a_few_threads_however_often_they_are_given_up():
    freed, began = threading.Event(), []

    def hang():
        began.append(True)
        freed.wait()

    async def main():
        files, uid = OwnersFiles(), os.getuid()
        try:
            assert [await files.read(uid, hang, 0.01) for _ in range(5)] == [None] * 5
            assert await files.read(uid + 1, lambda: "another's", None) == "another's"
        finally:
            freed.set()
        assert await files.read(uid, lambda: "again", None) == "again"

    asyncio.run(main())
    assert len(began) <= 2
