import json
import sys
from pathlib import Path

from tests.support.accelerators import Sysfs

SCRIPT = Path(sys.executable).with_name("gpuce-spark-discovery")


def addresses(result):
    found = json.loads(result.stdout)
    assert found.keys() == {"name", "addresses"} and found["name"] == "gpu"
    return found["addresses"]


def test_it_prints_the_idle_gpus_of_any_vendor_or_those_of_its_job(make_driver, standin, folder):
    standin.resize(4)
    standin.occupy(0)
    gpuce = make_driver({**standin.environ, **Sysfs(folder, "kfd-older", "mic-knc").environ})
    gpuce("drain", standin.uuids[1])
    amd = [f"GPU-{14073402507705256556 + number:016x}" for number in (0, 1)]
    assert addresses(gpuce.execute(SCRIPT)) == standin.uuids[2:] + amd
    assert addresses(gpuce.execute(SCRIPT, "--numbers", "--gpu-vendor", "nvidia")) == ["2", "3"]
    in_job = "run", "--gpus", 2, "--gpu-vendor", "nvidia", "--", SCRIPT
    assert addresses(gpuce(*in_job)) == standin.uuids[2:]
    assert addresses(gpuce(*in_job, "--numbers")) == ["0", "1"]
    assert addresses(gpuce("run", "--gpus", 0, "--", SCRIPT)) == []
    standin.vacate(0)
    clash = gpuce.execute(SCRIPT, "--numbers", status=1)
    assert (clash.stdout, clash.stderr.count("\n")) == ("", 1) and "add --gpu-vendor" in clash.stderr
