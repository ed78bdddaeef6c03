"""`--on a,b` under the system daemon, with a stand-in for Torque."""

from tests.hosts.test_routing import targets
from tests.targets.test_pbs_and_lsf_site import site_with

PLACES = """
[targets.second]
kind = "torque"
poll_interval = "0.4s"
[targets.box]
kind = "host"
server = "ssh://box"
"""


def test_a_sweep_is_dealt_among_batch_targets_and_no_host(folder):
    with site_with(folder, "torque", PLACES) as (site, owner, _):
        site.root("drain", "local")
        words = "--on", "box,local,torque,second", "--param", "n=1..40", "--", "sleep", "9{n}0"
        assert "box gets none of it: a site's queue has no login" in owner("submit", *words).stderr
        assert targets(owner).keys() == {"torque", "second"}
        owner("cancel", "sweep:1")
        owner("wait", "sweep:1", status=1)
