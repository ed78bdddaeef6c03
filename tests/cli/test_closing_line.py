import os
import pty
import re


def test_run_ends_with_what_was_used_but_only_on_a_terminal(gpuce):
    assert gpuce("run", "--", "true").stderr == ""
    ours, theirs = pty.openpty()
    try:
        assert gpuce.start("run", "--", "sleep", "0.1", stderr=theirs).communicate()[0] == ""
        os.set_blocking(ours, False)
        assert re.search(r"gpuce: job 2 used [\d.]+s of GPU time.*\r\n\Z", os.read(ours, 4096).decode())
    finally:
        os.close(ours)
        os.close(theirs)
