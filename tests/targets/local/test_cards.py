"""Which cards a job gets, through the real NVML binding."""

import asyncio
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest

from gpuce.devices.idle import Thresholds
from gpuce.targets.local.cards import Cards
from gpuce.testing.driver import eventually
from tests.support.jobs import alive, cards, gated, kill, lines, open_gate, services, started, states

VISIBLE = "--", "printenv", "CUDA_VISIBLE_DEVICES"


def test_mixed_cards_are_given_as_indices_in_bus_order(gpuce, standin):
    for index in 0, 1:
        standin.set(index, name="NVIDIA A10", mem_total=23028)
    standin.set(6, name="NVIDIA H100 80GB HBM3", mem_total=81559)
    names = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GPUCE_GPU_INDICES", "GPUCE_GPU_UUIDS"
    shown = gpuce("run", "--gpu-model", "a100", "--gpus", 2, "--", "printenv", *names).stdout
    assert shown.split() == ["2,3", "PCI_BUS_ID", "2,3", ",".join(standin.uuids[2:4])]
    assert gpuce("run", "--gpu-mem", "80G", *VISIBLE).stdout == "6\n"

    refusal = gpuce.refusal("submit", "--gpu-model", "a10", "--gpus", 3, "--", "true")
    assert "3 a10 GPUs" in refusal and "2 x NVIDIA A10 (22.5G)" in refusal
    assert "this machine has" in gpuce.refusal("submit", "--gpu-mem", "100G", "--", "true")

    gpuce.configure("[devices]\nby_uuid = true")
    assert gpuce("run", "--gpu-model", "h100", *VISIBLE).stdout == standin.uuids[6] + "\n"


def test_a_mask_binds_its_submitter_and_nobody_else(gpuce):
    mask = {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert [gpu["index"] for gpu in gpuce.json("gpus", env=mask)] == [2, 3]
    assert gpuce.output(gpuce.submit("--gpus", 2, *VISIBLE, env=mask)) == "2,3\n"
    assert "CUDA_VISIBLE_DEVICES=2,3 leaves you" in gpuce.refusal("submit", "--gpus", 3, *VISIBLE, env=mask)
    assert gpuce.output(gpuce.submit("--gpus", 8, *VISIBLE)) == "0,1,2,3,4,5,6,7\n"


@pytest.mark.slow
def test_four_mig_slices_run_four_jobs_and_their_card_none(gpuce, standin):
    standin.resize(1)
    slices = standin.split(0, 4)
    script = "echo $CUDA_VISIBLE_DEVICES >> slices; until [ -e gate ]; do sleep 0.1; done # {n}"
    gpuce.sweep("--param", "n=1..5", "--", "sh", "-c", script)
    assert sorted(lines(gpuce, "slices", 4)) == sorted(slices)
    assert states(gpuce) == ["running"] * 4 + ["waiting"]
    assert "one MIG slice" in gpuce.refusal("submit", "--gpus", 2, "--", "true")
    open_gate(gpuce)
    usage = gpuce.json("wait", "1-5")[0]["usage"]
    assert usage["gpu_seconds"] > 0 and usage["mean_utilization"] is None


@pytest.mark.slow
def test_a_card_with_no_memory_reading_is_usable(gpuce, standin):
    standin.resize(1)
    standin.set(0, mem_total=None)
    assert [(gpu["state"], gpu["memory_bytes"]) for gpu in gpuce.json("gpus")] == [("free", None)]
    job = gpuce.finish(gpuce.submit("--", "true"))
    assert job["usage"]["gpu_seconds"] > 0 and job["usage"]["peak_memory_bytes"] is None


def test_fifty_jobs_from_four_shells_never_overlap_on_a_card(gpuce, standin):
    standin.resize(4)
    script = "mkdir card$CUDA_VISIBLE_DEVICES && sleep 0.05 && rmdir card$CUDA_VISIBLE_DEVICES # {n}"
    shells = [
        gpuce.start("submit", "--wait", "--param", f"n=1..{count}", "--", "sh", "-c", script)
        for count in (12, 12, 13, 13)
    ]
    ids = [int(line) for shell in shells for line in shell.communicate()[0].split()]
    assert sorted(ids) == list(range(1, 51))
    assert [shell.returncode for shell in shells] == [0] * 4
    assert states(gpuce) == ["succeeded"] * 50


def test_a_card_is_read_again_just_before_it_is_given_out(gpuce, standin):
    assert {gpu["state"] for gpu in gpuce.json("gpus")} == {"free"}
    standin.occupy(0)
    assert gpuce.output(gpuce.submit(*VISIBLE)) == "1\n"


def test_gpus_and_why_name_what_is_in_the_way(gpuce, standin):
    me = psutil.Process()
    standin.occupy(0, pid=me.pid)
    standin.set(1, mem_used=30 * 1024)
    standin.set(2, temp=95)
    standin.set(3, fail="*:15")
    standin.occupy(4, mem=900, type="G")
    gpuce("drain", 5, 6, "--reason", "fan is failing")
    standin.set(7, ecc_uncorrected=2)
    expected = [
        ("busy", f"{me.username()}'s {me.name()[:15]}"),
        ("busy", "30G of memory"),
        ("unhealthy", "too hot"),
        ("unhealthy", "lost"),
        ("free", ""),
        ("drained", "fan is failing"),
        ("drained", "fan is failing"),
        ("unhealthy", "ECC"),
    ]
    job = gpuce.submit("--gpus", 2, "--", "true")
    why = gpuce("why", job).stdout
    for gpu, (state, reason) in zip(gpuce.json("gpus"), expected, strict=True):
        assert gpu["state"] == state and reason in (gpu["reason"] or "") and reason in why
    assert "too hot" in gpuce("doctor", status=1).stdout

    gpuce.kill_daemon()
    gpuce("undrain", standin.uuids[6])
    assert cards(gpuce.finish(job)) == [4, 6]
    gpuce.configure("[idle]\nmax_temperature = 99")
    assert gpuce.json("gpus")[2]["state"] == "free"


def test_a_card_that_hangs_is_unhealthy_and_the_others_work(gpuce, standin):
    standin.resize(2)
    standin.hang(0)
    gpuce.configure('[devices]\ntimeout = "2s"')
    assert cards(gpuce.finish(gpuce.submit("--", "true"))) == [1]
    hung = gpuce.json("gpus")[0]
    assert hung["state"] == "unhealthy" and "hangs" in hung["reason"]


def test_jobs_start_on_other_cards_while_one_has_yet_to_answer(gpuce, standin):
    standin.resize(2)
    standin.hang(0)
    gpuce.configure('[devices]\ntimeout = "1h"')
    started(gpuce, gpuce.submit(*gated()))
    assert cards(gpuce.show(1)) == [1]
    # A reader that is stuck in the driver does not notice that its daemon has gone.
    kill(*services(gpuce, "reader"))


@pytest.mark.slow
def test_a_card_that_is_slow_to_answer_is_still_read_and_given_out(gpuce, standin):
    standin.resize(1)
    gpuce("gpus")
    (reader,) = services(gpuce, "reader")
    reader.suspend()
    try:
        job = gpuce.submit("--", "true")
        time.sleep(1.5)  # Past the time after which a reading counts as slow.
        assert gpuce.show(job)["state"] == "waiting"
    finally:
        reader.resume()
    assert cards(gpuce.finish(job)) == [0] and alive(reader)


@pytest.mark.slow
def test_a_leftover_child_is_ended_and_its_card_waits_for_the_memory(gpuce, standin):
    standin.resize(1)
    first = gpuce.submit(
        "--", "sh", "-c", "sleep 1000 & echo $! > child; sleep 1.2; until [ -e gate ]; do sleep 0.1; done"
    )
    child = psutil.Process(int(lines(gpuce, "child")[0]))
    standin.occupy(0, pid=child.pid, mem=30 * 1024)
    second = gpuce.submit("--", "true")
    open_gate(gpuce)
    assert gpuce.finish(first)["state"] == "succeeded"
    assert not alive(child)
    assert "GPU 0 is busy" in gpuce("why", second).stdout
    standin.vacate(0)
    assert gpuce.finish(second)["state"] == "succeeded"


@pytest.mark.slow
def test_a_job_without_gpus_passes_a_backlog_and_sees_no_card(gpuce, standin):
    standin.resize(1)
    jobs = gpuce.sweep("--param", "n=1..20", *gated("{n}"))
    started(gpuce, jobs[0])
    assert gpuce.output(gpuce.submit("--gpus", 0, *VISIBLE)) == "\n"
    assert states(gpuce, "1-20") == ["running"] + ["waiting"] * 19


def test_only_a_bounded_number_of_small_jobs_pass_a_large_one(gpuce):
    gpuce.configure("[targets.local]\nmax_passes = 3")
    started(gpuce, gpuce.submit(*gated()))
    large = gpuce.submit("--gpus", 8, "--", "true")
    small = gpuce.sweep("--param", "n=1..10", "--", "true", "{n}")
    gpuce("wait", *small[:3])
    assert f"kept for job {large}" in gpuce("why", small[3]).stdout
    open_gate(gpuce)
    ended = gpuce.json("wait", large, *small[3:])
    assert all(job["started_at"] >= ended[0]["ended_at"] for job in ended[1:])


@pytest.mark.slow
def test_backfill_follows_time_limits_while_they_run(gpuce):
    running = gpuce.submit("--time", "1h", *gated())
    started(gpuce, running)
    large = gpuce.submit("--gpus", 8, "--", "true")
    long, short = (gpuce.submit("--time", limit, "--", "true") for limit in ("2h", "10m"))
    gpuce("wait", short)
    assert "starts within" in gpuce("why", large).stdout
    assert gpuce.show(long)["reason_code"] == "priority"
    gpuce("suspend", running)
    gpuce("wait", long)


@pytest.mark.slow
def test_twenty_thousand_jobs_wait_with_no_process_or_descriptor_each(gpuce, standin):
    standin.resize(1)
    standin.occupy(0)
    gpuce.prefix = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
    assert len(gpuce.sweep("--param", "n=1..20000", "--", "true", "{n}")) == 20_000
    daemon = psutil.Process(gpuce.daemon_pid())
    assert daemon.num_fds() < 30 and len(daemon.children()) <= 2
    assert "19,800 waiting" in gpuce("ls").stdout
    standin.vacate(0)
    gpuce("wait", 1)


@pytest.mark.slow
def test_no_driver_and_a_mismatched_one_each_give_the_remedy(make_driver, standin):
    standin.system["fail"] = "Init:18"
    standin.save()
    mismatched = make_driver(standin.environ)
    assert "reboot" in mismatched("gpus", status=1).stderr
    assert "does not match its library" in mismatched.refusal("submit", "--", "true")
    assert "does not match its library" in mismatched("doctor", status=1).stdout
    standin.system["fail"] = None
    standin.save()
    eventually(lambda: mismatched("gpus", status=None).returncode == 0, "the mended driver to be seen")

    without = make_driver()
    if without("gpus", status=None).returncode:  # Unless this machine has real cards.
        assert "--pretend" in without("run", "--", "true", status=125).stderr
    assert without("run", "--gpus", 0, "--", "echo", "hello").stdout == "hello\n"


def test_pretend_gpus_are_labelled_and_kept_apart(gpuce):
    pretend = {"GPUCE_PRETEND": "3"}
    try:
        assert gpuce("--pretend", 3, "run", "--gpus", 3, "--", "printenv", "GPUCE_GPU_COUNT").stdout == "3\n"
        assert [gpu["model"] for gpu in gpuce.json("gpus", env=pretend)] == ["Pretend GPU"] * 3
        assert len(gpuce.json("ls", env=pretend)) == 1
        assert gpuce.json("ls") == []
        assert "up to 64" in gpuce.refusal("--pretend", "many", "ls")
    finally:
        gpuce("daemon", "stop", env=pretend)


@pytest.mark.slow
def test_no_card_of_a_drained_machine_is_shown_as_free(gpuce, standin):
    standin.occupy(0)
    gpuce("drain", "local", "--reason", "moving")
    busy, *others = gpuce.json("gpus")
    assert busy["state"] == "busy"
    assert {(gpu["state"], gpu["reason"]) for gpu in others} == {("drained", "moving")}
    gpuce("undrain", 3, "local")
    assert [gpu["state"] for gpu in gpuce.json("gpus")] == ["busy", *["free"] * 7]


@pytest.mark.slow
def test_the_index_is_from_the_reading_just_before_the_start(gpuce, standin):
    standin.resize(3)
    standin.set(2, name="NVIDIA H100")
    assert gpuce("run", "--gpu-model", "h100", *VISIBLE).stdout == "2\n"
    del standin.gpus[0]
    standin.save()
    assert gpuce("run", "--gpu-model", "h100", *VISIBLE).stdout == "1\n"


def test_a_card_that_was_lost_while_nothing_waited_is_not_counted(gpuce, standin):
    standin.set(2, name="NVIDIA H100")
    gpuce("gpus")
    standin.set(0, fail="*:15")
    time.sleep(1.5)  # Past the time for which one look at all the cards stands.
    assert gpuce("run", "--gpu-model", "h100", *VISIBLE).stdout == standin.uuids[2] + "\n"


@pytest.mark.slow
def test_cards_are_given_in_the_preferred_order(gpuce, standin):
    gpuce.configure(f'[devices]\nprefer = [7, "{standin.uuids[3][:12]}"]')
    jobs = [gpuce.submit(*gated()) for _ in range(3)]
    assert [cards(gpuce.reach(job, "running")) for job in jobs] == [[7], [3], [0]]


def test_slices_can_be_told_apart(gpuce, standin):
    standin.resize(1)
    slices = standin.split(0, 4)
    rows = gpuce("gpus").stdout.splitlines()[1:5]
    assert [row.split()[:2] for row in rows] == [["0", name[:12]] for name in slices]


def test_a_warning_about_a_free_card_is_shown(gpuce, standin):
    standin.set(0, remapped="1,0,1,0", fail="GetTotalEnergyConsumption:27")
    first = gpuce.json("gpus")[0]
    assert first["state"] == "free" and "remapped" in first["reason"]
    assert "nvmlDeviceGetTotalEnergyConsumption failed" in gpuce("doctor").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("obstacle", "remedy"),
    [
        ({"mode": 2}, "nvidia-smi -c DEFAULT"),
        ({"ecc_uncorrected": 1}, "--gpu-reset"),
        ({}, "max_display_memory"),
    ],
)
def test_doctor_and_run_say_when_waiting_will_not_help(gpuce, standin, obstacle, remedy):
    standin.resize(1)
    standin.occupy(0)
    gpuce("doctor")
    running = gpuce.start("run", "--", "true")
    assert "1 busy" in next(line for line in running.stderr if "needs" in line)
    standin.rows = []
    standin.occupy(0, mem=0 if obstacle else 3000, type="G")
    standin.set(0, **obstacle)
    assert "waiting will not change that" in next(line for line in running.stderr if "needs" in line)
    assert remedy in running.stderr.readline()
    told = gpuce("doctor", status=1).stdout
    assert remedy in told and "no card can be given" in told
    standin.vacate(0)
    standin.set(0, **dict.fromkeys(obstacle, 0))
    assert running.wait() == 0


def test_the_strict_setting_for_programs_that_draw_spares_the_display_server(gpuce, standin):
    standin.resize(2)
    me = psutil.Process()
    standin.occupy(0, pid=me.pid, mem=4, type="G")
    standin.occupy(1, mem=155, type="CG")
    gpuce.configure(f'[idle]\nmax_display_memory = "0M"\nignore_processes = ["{me.name()}"]')
    assert [gpu["state"] for gpu in gpuce.json("gpus")] == ["free", "busy"]


def test_a_caller_is_told_that_the_driver_is_starting(gpuce, standin):
    standin.system["starting"] = 1
    standin.save()
    running = gpuce.start("run", *VISIBLE)
    told = running.stderr.readline()
    assert "driver is starting" in told and "nvidia-smi -pm 1" in told
    standin.system["starting"] = 0
    standin.save()
    assert running.communicate()[0] == "0\n"


@pytest.mark.slow
def test_a_drained_or_faulty_card_is_let_go_while_jobs_run_and_wait(gpuce, standin, folder):
    standin.resize(4)
    for index in range(4):
        standin.set(index, node=folder / f"nvidia{index}")
    standin.set(2, ecc_uncorrected=1)
    standin.occupy(3)
    gpuce("drain", 1)
    running, waiting = gpuce.sweep("--param", "n=1..2", *gated("{n}"))
    eventually(lambda: (gpuce.show(running)["usage"] or {}).get("mean_utilization") is not None)

    def held():
        """None if a reader ends as it is looked at."""
        with suppress(psutil.Error):
            files = [file.path for reader in services(gpuce, "reader") for file in reader.open_files()]
            return {int(path[-1]) for path in files if path.startswith(f"{folder}/nvidia")}

    eventually(lambda: len(services(gpuce, "reader")) == 2 and held() == {0, 3})
    standin.set(2, ecc_uncorrected=0)
    assert cards(gpuce.reach(waiting, "running")) == [2]
    open_gate(gpuce)
    eventually(lambda: held() == set())


def test_a_faulty_card_rests_longer_where_the_driver_is_slow_to_start(standin, monkeypatch):
    monkeypatch.setattr("gpuce.targets.local.cards._FAULT_REST_SECONDS", 0)
    standin.system["start_ms"] = 3000
    standin.resize(2)
    standin.set(0, ecc_uncorrected=1)
    settings = SimpleNamespace(thresholds=Thresholds(), for_nodes={"devices": {}})
    known = Cards(SimpleNamespace(environ=standin.environ, settings=settings, drains={}))

    async def look():
        await known.discover(0)
        await known.read(known.devices)

    with closing(known.machine):
        asyncio.run(look())
    assert [known.left_alone(uuid) for uuid in standin.uuids] == [True, False]
    assert known.rest_seconds == pytest.approx(10 * known.machine.reader.start_seconds)
