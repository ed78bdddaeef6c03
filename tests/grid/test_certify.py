import pytest

from tests.support import lab
from tests.support import system as systems
from tests.support.service import Issuer, serving


def statuses(report):
    return {one["check"]: one["status"] for one in report}


def test_it_passes_on_a_sound_machine(gpuce, standin):
    standin.resize(2)
    report = gpuce.json("certify")
    found = statuses(report)
    assert found.pop("container") == "not applicable" and found.pop("mode") != "failed"
    assert set(found.values()) == {"passed"} and len(found) == 8, report
    assert "waiting" not in gpuce("ls").stdout


@pytest.mark.slow
def test_it_fails_on_a_broken_site(gpuce, standin):
    """The site's `sh` overrides every job's binding, and swallows its status."""
    standin.resize(2)
    gpuce.write("sh", '#!/bin/sh\nCUDA_VISIBLE_DEVICES=0 GPUCE_GPU_UUIDS=same /bin/sh "$@"\nexit 0\n', 0o755)
    found = statuses(
        gpuce.json("certify", "--image", "./absent.sif", status=1, env={"PATH": f"{gpuce.folder}:/usr/bin"})
    )
    assert [name for name, status in found.items() if status == "failed"] == [
        "count",
        "no shared card",
        "container",
        "receipt",
    ]


@pytest.mark.lab
def test_it_passes_through_the_service_on_the_real_slurm(folder, standin):
    standin.resize(4)
    for index in 0, 1:
        standin.set(index, name="Tesla K20m")
    standin.system["setters"] = "anyone"
    standin.save()
    issuer = Issuer(folder)
    # The lab's nodes are one host with one set of stand-in cards, so one of them is taken out of service.
    settings = issuer.settings('account = "daemon"') + '[targets.slurm]\npoll_interval = "1s"\n'
    with (
        lab.running("slurm") as slurm,
        systems.running(folder, settings, standin.environ, slurm.root) as system,
    ):
        slurm.admin("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
        with serving(system.user("sys")) as url:
            remote = {"GPUCE_SERVER": url, "BEARER_TOKEN": issuer.token("ann")}
            report = system.user("bin").json("certify", "--on", "slurm", env=remote, status=None)
    found = statuses(report)
    assert found.pop("container") == "not applicable" and set(found.values()) == {"passed"}, report
