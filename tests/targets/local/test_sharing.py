"""`--share`, and cards that are close together."""

from pathlib import Path

import pytest

from gpuce.model.device import Device, Need
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import cards

SLEEPER = "--", "sh", "-c", "echo $$; exec sleep 900"
# Above any pid here, as the host's pids may be from inside a pod.
HOST_PID = 1 << 30


def share(size):
    return "--share", "--gpu-mem", size


def pid_of(gpuce, job):
    return int(eventually(lambda: gpuce("logs", job).stdout))


@pytest.mark.slow
def test_declared_memory_counts_from_the_start_across_users(gpuce, standin, make_driver):
    """Six jobs of 20G on an 80G card, none of which has allocated anything yet."""
    standin.resize(1)
    standin.set(0, mem_total=81920)
    other = make_driver(standin.environ, needs.as_user(4243))
    ours = gpuce.sweep("--name", "{n}", "--param", "n=1..3", *share("20G"), *SLEEPER)
    gpuce.reach(ours[-1], "running")
    theirs = other.sweep("--name", "{n}", "--param", "n=1..3", *share("20G"), *SLEEPER)
    other.reach(theirs[0], "running")
    whole = gpuce.submit("--", "echo", "alone")
    assert "0K is left" in other.json("why", theirs[1])["details"][0]
    assert [job["state"] for job in other.json("ls")] == ["running", "waiting", "waiting"]
    (card,) = gpuce.json("gpus")
    assert (card["state"], card["jobs"]) == ("allocated", ours) and "a job of 4243's" in card["reason"]

    gpuce("cancel", ours[0])
    other.reach(theirs[1], "running")
    gpuce("cancel", *ours)
    other.reach(theirs[2], "running")
    assert gpuce.json("why", whole)["state"] == "waiting"
    other("cancel", "--all")
    assert gpuce.output(whole) == "alone\n"


def test_jobs_are_packed_and_keep_off_whole_jobs_outsiders_and_overruns(gpuce, standin):
    standin.resize(5)
    assert "--gpu-mem" in gpuce.refusal("submit", "--share", "--", "true")

    def start(*options):
        job = gpuce.submit(*options, *SLEEPER)
        return job, gpuce.reach(job, "running")["gpus"][0]["index"]

    assert start()[1] == 0
    first, card = start(*share("10G"))
    standin.occupy(card, pid=pid_of(gpuce, first), mem=9000, sm=50)
    standin.set(card, util=90)
    assert (card, start(*share("10G"))[1]) == (1, 1)

    standin.vacate(1)
    standin.occupy(1, pid=pid_of(gpuce, first), mem=25000, sm=50)
    assert start(*share("5G"))[1] == 2
    assert "declared 20G" in gpuce.json("gpus")[1]["reason"]
    eventually(
        lambda: any(
            "10G" in text
            for shown in [gpuce.show(first)]
            for text in shown["warnings"] + shown["usage"]["hints"]
        )
    )

    standin.occupy(2, pid=1, mem=100)
    assert start(*share("5G"))[1] == 3


def test_a_jobs_cards_are_close_together(gpuce, standin, folder):
    standin.resize(4)
    for index, (numa, switch) in enumerate([(0, "0000:10"), (0, "0000:20"), (1, "0000:30"), (1, "0000:30")]):
        address = f"0000:{index + 1:02}:00.0"
        card = folder / f"sys/devices/pci0000:0{numa}/{switch}:00.0/{address}"
        card.mkdir(parents=True)
        (card / "numa_node").write_text(f"{numa}\n")
        (folder / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
        (folder / "sys/bus/pci/devices" / address).symlink_to(f"../../../{card.relative_to(folder / 'sys')}")
    gpuce.environ["GPUCE_SYSFS"] = str(folder / "sys")
    assert gpuce("run", "--gpus", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "2,3\n"


def test_one_model_matters_more_than_closeness():
    places = [("a100", "0"), ("t4", "0"), ("a100", "1")]
    cards = [
        Device("nvidia", n, f"GPU-{n}", model, details={"place": [numa]})
        for n, (model, numa) in enumerate(places)
    ]
    assert [card.index for card in Need(2).choose(cards)] == [0, 2]


@pytest.mark.slow
def test_in_a_pod_shares_are_judged_by_memory(gpuce, standin):
    standin.resize(2)
    gpuce.configure('[meter]\ninterval = "0.1s"')
    first = gpuce.submit(*share("10G"), *SLEEPER)
    gpuce.reach(first, "running")
    standin.occupy(0, pid=HOST_PID, mem=9000)
    assert cards(gpuce.reach(gpuce.submit(*share("10G"), *SLEEPER), "running")) == [0]
    standin.vacate(0)
    standin.occupy(0, pid=HOST_PID, mem=25000)
    assert cards(gpuce.reach(gpuce.submit(*share("5G"), *SLEEPER), "running")) == [1]
    eventually(lambda: "together used more than they declared" in "".join(gpuce.show(first)["warnings"]))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["inherited", "named", "default"])
def test_under_mps_an_exclusive_card_is_shared_and_named_by_uuid(gpuce, standin, folder, where):
    standin.resize(1)
    standin.set(0, mode=3)
    gpuce("gpus")  # The daemon's own environment knows nothing of MPS.
    options, environ = share("10G"), {}
    if where == "default":
        (folder / "tmp/nvidia-mps").mkdir(parents=True)
        (folder / "tmp/nvidia-mps/control").touch()
    elif where == "named":
        options += "--env", f"CUDA_MPS_PIPE_DIRECTORY={folder}"
    else:
        environ = {"CUDA_MPS_PIPE_DIRECTORY": str(folder)}
    standin.occupy(0, pid=pid_of(gpuce, gpuce.submit(*options, *SLEEPER, env=environ)), type="M")
    joined = gpuce.submit(*options, "--", "printenv", "CUDA_VISIBLE_DEVICES", env=environ)
    assert gpuce.output(joined) == standin.uuids[0] + "\n"
    if where != "default":
        assert "use MPS" in gpuce("why", gpuce.submit(*share("10G"), "--", "true")).stdout


def test_a_job_over_its_share_is_told_and_named_to_its_colleague(gpuce, standin, make_driver):
    standin.resize(1)
    other = make_driver(standin.environ, needs.as_user(4243))
    ours, theirs = gpuce.submit(*share("20G"), *SLEEPER), other.submit(*share("10G"), *SLEEPER)
    pid_of(gpuce, ours)
    greedy = pid_of(other, theirs)
    standin.occupy(0, pid=greedy, mem=18000)
    errors = Path(other.show(theirs)["stderr_path"])
    eventually(lambda: "warning: it used more than its share, 10G of GPU 0" in errors.read_text())
    (warning,) = eventually(lambda: gpuce.show(ours)["warnings"])
    assert warning == f"a job of 4243's (pid {greedy}) used more than its share, 10G of GPU 0"
    assert other.show(theirs)["state"] == "running"


@pytest.mark.slow
def test_a_setting_stops_only_the_job_that_is_over_its_share(gpuce, standin):
    standin.resize(1)
    gpuce.configure("[meter]\nstop_over_share = true")
    modest, greedy = (gpuce.submit(*share("10G"), *SLEEPER) for _ in range(2))
    standin.occupy(0, pid=pid_of(gpuce, modest), mem=9000)
    standin.occupy(0, pid=pid_of(gpuce, greedy), mem=18000)
    stopped = gpuce.finish(greedy)
    assert (stopped["state"], stopped["reason_code"]) == ("failed", "over_share")
    assert gpuce.show(modest)["state"] == "running"
