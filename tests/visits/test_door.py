"""A job's door, where another user has been first."""

import os
import sys

from gpuce.system import door
from tests.support import needs

# Takes the door's name and one like it, and never answers at either.
SQUAT = r"""
import socket, sys
held = []
for name in sys.argv[1], sys.argv[1] + "/" + "0" * 16:
    held += socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    held[-2].bind("\0gpuce-door/" + name)
    held[-2].listen(0)
    held[-1].connect("\0gpuce-door/" + name)
print("taken", flush=True)
sys.stdin.read()
"""


def test_whoever_takes_its_name_first_keeps_nobody_out(make_driver):
    stranger, name = make_driver(prefix=needs.as_user(1)), os.urandom(8).hex()
    with stranger.spawn(sys.executable, "-ISc", SQUAT, name) as squatter:
        assert squatter.stdout.readline() == "taken\n"
        assert door.knock(name) is None
        with door.listen(name) as listener, door.knock(name) as outside, door.admit(listener) as inside:
            outside.sendall(b"in")
            assert inside.recv(2) == b"in"
