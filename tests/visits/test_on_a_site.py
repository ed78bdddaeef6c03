"""`attach` and `forward` under the system daemon."""

import sys

import pytest

from gpuce.system import door
from gpuce.testing.driver import eventually
from tests.daemon.test_confinement import HIDE_CGROUPS, OWN_DEV, in_own_mounts
from tests.support import needs
from tests.support import system as systems
from tests.support.containers import OPENABLE
from tests.support.visiting import address_of, answer_for, echoing, started

pytestmark = pytest.mark.slow

# Prints what the door with this name answers to a request for the job's port.
KNOCK = r"""
import contextlib, socket, sys
from gpuce.system.splicing import SocketEnd
from gpuce.system.strands import Braid
door = socket.socket(socket.AF_UNIX)
door.connect("\0gpuce-door/" + sys.argv[1])
braid = Braid(SocketEnd(door).read, SocketEnd(door).write)
braid.say({"forward": True})
print(*next(braid.messages(), ()))
"""


@pytest.mark.parametrize("way", ["cgroups", "namespaces"])
def test_a_command_is_confined_as_its_job_is(folder, standin, way):
    needs.cgroups()
    standin.resize(4)
    standin.occupy(0)
    mounts = in_own_mounts(OWN_DEV, HIDE_CGROUPS * (way == "namespaces"))
    with systems.running(folder, "", standin.environ, mounts) as system:
        ann = system.user("daemon")
        job = ann.submit("--gpus", 2, "--", "sleep", 900)
        look = f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES $(id -u)"
        seen = ann("attach", "--wait", job, "--", "sh", "-c", look).stdout
        assert seen.split() == ["/dev/nvidia1", "/dev/nvidia2", "0,1", "1"]


def test_only_the_owner_gets_in(folder, standin):
    with systems.running(folder, "", standin.environ) as system:
        ann, bob = system.user("daemon"), system.user("bin")
        job = ann.submit(*echoing())
        with started(ann, "forward", job, "--json") as forward:
            address = address_of(forward)
            assert [answer_for(one, address["port"]) for one in (ann, bob, system.root)] == ["1hello", "", ""]
        assert eventually(lambda: ann.json("ls")[0]["port"], "its port") == address["job_port"]
        assert bob.show(job)["port"] is None

        name = door.name_of(ann("attach", job, "printenv", "GPUCE_MARK").stdout.strip(), "visits")
        assert ann.execute(sys.executable, "-c", KNOCK, name).stdout == "port place\n"
        for other in bob, system.root:
            assert "only its owner" in other.refusal("attach", job, "--", "true")
            assert "only its owner" in other.refusal("forward", job)
            assert other.execute(sys.executable, "-c", KNOCK, name).stdout == "\n"
