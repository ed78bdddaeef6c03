import os
import signal
import sys
from math import inf
from types import SimpleNamespace

import pytest

from gpuce.devices import reader
from gpuce.model.device import Device, Reading
from gpuce.shepherd import meter as meter_module
from gpuce.shepherd import sampler
from gpuce.shepherd.meter import Meter
from gpuce.system import tree
from gpuce.testing.driver import eventually
from tests.support.jobs import started
from tests.support.metered import ANY_LOAD, OFTEN, let_go, measured, showing, waiting


def on_one_node(**fields):
    """As much of an attempt as a meter needs."""
    return SimpleNamespace(idle_elsewhere=lambda: inf, **fields)


def readers_of(shepherd):
    return [child for child in shepherd.children() if child.name() == "gpuce-reader"]


def test_known_readings_reach_the_receipt_live_and_final(gpuce, standin):
    gpuce.configure(OFTEN + ANY_LOAD)
    standin.resize(2)
    standin.set(0, util=80)
    standin.set(1, energy_mj=None, power_mw=100_000)
    job = gpuce.submit("--gpus", 2, *waiting())
    started(gpuce, job)
    standin.set(0, mem_used=3072, energy_mj=1_000_000 + 7_200_000)
    showing(gpuce, job, lambda shown: shown["usage"]["peak_memory_bytes"], "the memory to show")
    live = showing(gpuce, job, measured(2), "two seconds of readings")["usage"]
    assert live["hints"] == ["asked for 2 GPUs and used 1 so far"]
    card = gpuce.json("gpus")[0]
    assert (card["state"], card["utilization"], card["memory_used_bytes"]) == ("allocated", 0.8, 3 << 30)
    assert "3G/40G  80%" in gpuce("gpus").stdout

    standin.set(0, mem_used=0)
    usage = let_go(gpuce, job)["usage"]
    busy, idle = usage["devices"]
    assert (busy["mean_utilization"], busy["peak_utilization"], busy["energy_joules"]) == (0.8, 0.8, 7200)
    assert set(busy["series"]) - {None} == {80}
    assert idle["mean_utilization"] == 0
    assert idle["energy_joules"] == pytest.approx(100 * idle["measured_seconds"], rel=0.5)
    assert (usage["peak_memory_bytes"], usage["unknown"]) == (3 << 30, {})
    assert usage["mean_utilization"] == pytest.approx(0.4, abs=0.05)
    assert usage["gpu_seconds"] == pytest.approx(2 * busy["seconds"])
    text = gpuce("show", job).stdout
    assert "▇▇▇" in text and "mean 80%, peak 80%, 3G" in text and "asked for 2 GPUs and used 1\n" in text


@pytest.mark.slow
def test_cpu_time_and_memory_are_the_jobs_and_a_trivial_job_starts_no_reader(gpuce):
    gpuce.configure(OFTEN)
    work = "import time; held = b'x' * (200 << 20)\nwhile time.process_time() < 0.3: pass"
    usage = gpuce.finish(gpuce.submit("--gpus", 0, "--", sys.executable, "-c", work))["usage"]
    assert usage["cpu_seconds"] >= 0.29 and 200 << 20 <= usage["host_memory_bytes"] < 260 << 20
    assert (usage["gpu_seconds"], usage["unknown"]) == (0, {})

    gpuce.configure("")
    jobs = gpuce.sweep("--param", "n=1..5", "--max-running", 1, "--", "true", "{n}")
    gpuce("wait", *jobs)
    brief = [usage for usage in (one["usage"] for one in gpuce.json("ls")) if 0 < usage["gpu_seconds"] < 0.5]
    assert brief
    for usage in brief:
        assert usage["mean_utilization"] is None
        assert usage["unknown"]["mean_utilization"] == "the job was too short to measure"


@pytest.mark.slow
def test_case_3_stray_use_is_named_and_the_card_is_not_given_out(gpuce, standin):
    gpuce.configure(OFTEN)
    standin.resize(2)
    job = gpuce.submit("--name", "sly", *waiting())
    standin.occupy(1, pid=started(gpuce, job)[0].pid)
    warned = showing(gpuce, job, lambda shown: shown["warnings"], "the warning")
    assert warned["warnings"] == ["it used GPU 1, though it was given only GPU 0"]
    card = gpuce.json("gpus")[1]
    assert card["state"] == "busy" and f"stray use by job {job} (sly)" in card["reason"]
    other = gpuce.submit("--", "true")
    assert "GPU 1 is busy" in " ".join(gpuce.json("why", other)["details"])
    assert gpuce.show(other)["state"] == "waiting"
    assert let_go(gpuce, job)["warnings"] == warned["warnings"]
    assert [gpu["index"] for gpu in gpuce.finish(other)["gpus"]] == [0]


@pytest.mark.slow
def test_case_11_idle_time_shows_live_and_a_rule_warns_then_stops(gpuce, standin):
    gpuce.configure(OFTEN + 'warn_idle = "0.5s"\n')
    warned = gpuce.submit(*waiting())
    live = showing(gpuce, warned, lambda shown: shown["warnings"], "the warning")
    assert live["warnings"] == ["its GPU was idle for 0.5s"] and live["usage"]["idle_seconds"] >= 0.5
    assert "idle for" in gpuce.json("gpus")[0]["reason"]
    assert "for the last" in gpuce("show", warned).stdout
    assert let_go(gpuce, warned)["state"] == "succeeded"

    gpuce.configure(OFTEN + 'stop_idle = "1s"\n' + ANY_LOAD)
    standin.set(0, util=50)
    # It starts no child, since a shell that is doing so does not show as stopped.
    script = "echo $$ $PPID >> started.$GPUCE_JOB_ID; exec sleep 900"
    half_busy = gpuce.submit("--gpus", 2, "--", "sh", "-c", script)
    stopped = gpuce.finish(gpuce.submit(*waiting()))
    assert (stopped["state"], stopped["reason_code"]) == ("failed", "idle")
    assert stopped["warnings"] == ["its GPU was idle for 0.5s; after 1s a job is stopped"]
    showing(gpuce, half_busy, measured(2), "twice the limit to pass")
    gpuce("suspend", half_busy)
    eventually(lambda: started(gpuce, half_busy)[0].status() == "stopped")
    showing(gpuce, half_busy, measured(gpuce.show(half_busy)["usage"]["gpu_seconds"] / 2 + 1), "a second")
    standin.set(0, util=0)
    since = gpuce.show(half_busy)["usage"]["gpu_seconds"] / 2
    assert showing(gpuce, half_busy, measured(since + 2), "it to lie idle")["state"] == "suspended"


@pytest.mark.slow
def test_case_28_unreadable_is_null_with_a_reason_and_hours_still_count(gpuce, standin):
    gpuce.configure(OFTEN + 'stop_idle = "0.2s"\n' + ANY_LOAD)
    standin.resize(2)
    standin.set(0, mig=1)
    slice_uuid = standin.uuids[0].replace("GPU", "MIG")
    standin.add(
        "mig", parent=standin.uuids[0], uuid=slice_uuid, name="A100 MIG 1g.5gb", mem_total=4864, mem_used=8
    )
    standin.set(1, name="NVIDIA GB10", mem_total=None, mem_used=None, mem_reserved=None, util=30)
    mig, gb10 = (gpuce.submit("--gpu-model", model, *waiting()) for model in ("1g.5gb", "gb10"))
    for job, missing, known in (
        (mig, "mean_utilization", "peak_memory_bytes"),
        (gb10, "peak_memory_bytes", "mean_utilization"),
    ):
        showing(gpuce, job, lambda shown, known=known: shown["usage"][known], "a reading")
        shown = let_go(gpuce, job)
        assert shown["state"] == "succeeded" and shown["usage"]["gpu_seconds"] > 0
        assert shown["usage"][missing] is None
        assert shown["usage"]["unknown"][missing] == "the device does not report it"
    assert "utilisation, energy: the device does not report it" in gpuce("show", mig).stdout


def test_usage_survives_a_killed_shepherd_and_every_attempt_counts(gpuce, standin):
    gpuce.configure(OFTEN + ANY_LOAD)
    standin.resize(1)
    standin.set(0, util=60)
    job = gpuce.submit(*waiting())
    saved = showing(gpuce, job, measured(0.5), "a save")["usage"]["devices"][0]["measured_seconds"]
    started(gpuce, job)[1].kill()
    lost = gpuce.reach(job, "lost")["usage"]
    assert lost["mean_utilization"] == 0.6 and lost["gpu_seconds"] >= saved

    standin.set(0, util=20)
    gpuce("retry", job)
    showing(gpuce, job, lambda shown: shown["attempts"] == 2 and measured(0.5)(shown), "the next attempt")
    usage = let_go(gpuce, job)["usage"]
    assert usage["gpu_seconds"] == pytest.approx(lost["gpu_seconds"] + usage["devices"][0]["seconds"])
    assert 0.2 < usage["mean_utilization"] < 0.6


@pytest.mark.slow
def test_a_hung_driver_delays_neither_a_cancel_nor_an_end(gpuce):
    # A shepherd that waited for its reader would wait for an hour.
    gpuce.configure(OFTEN + '[devices]\ntimeout = "1h"\n')
    jobs = cancelled, ending = [gpuce.submit(*waiting()) for _ in range(2)]
    readers = []
    for job in jobs:
        saved = showing(gpuce, job, measured(0.1), "a reading")["usage"]["cpu_seconds"]
        readers += readers_of(started(gpuce, job)[1])
        os.kill(readers[-1].pid, signal.SIGSTOP)
        showing(gpuce, job, lambda shown, saved=saved: shown["usage"]["cpu_seconds"] > saved, "another save")
    gpuce("cancel", cancelled)
    assert gpuce.reach(cancelled, "cancelled")["usage"]["mean_utilization"] == 0
    assert let_go(gpuce, ending)["state"] == "succeeded"
    eventually(lambda: not any(reader.is_running() for reader in readers), "the hung readers to be ended")


@pytest.mark.parametrize("gibibytes", [10, 1, 0.5])
def test_on_a_shared_card_only_the_jobs_own_processes_count(standin, monkeypatch, gibibytes):
    standin.resize(1)
    standin.occupy(0, pid=1, mem=9000, sm=60)
    standin.occupy(0, pid=os.getpid(), mem=1024, sm=20)
    standin.set(0, util=80, mem_used=10024)
    for name, value in standin.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sampler, "_spare", [])
    order = {
        "token": "tag.1.1",
        "spec": {"share": True, "gpu_mem": int(gibibytes * 2**30)},
        "devices": [Device("nvidia", 0, standin.uuids[0], memory_bytes=40 << 30)._asdict()],
        "settings": {"devices": {}, "meter": {"interval": 0.05}},
    }
    use, warnings = {}, set()
    supervisor = SimpleNamespace(processes=lambda: [os.getpid()], cause=None)
    meter = Meter(
        on_one_node(
            order=order,
            receipt={"devices": [use]},
            supervisor=supervisor,
            warn=lambda text, aloud: warnings.add(text),
        )
    )
    meter.begin()
    try:
        eventually(lambda: meter.tick() and (meter.report() or use["measured_seconds"]), "a reading")
    finally:
        meter.end()
        for machine in sampler._spare:
            machine.close()
    assert (use["mean_utilization"], use["peak_memory_bytes"], use["share"]) == (0.2, 1 << 30, gibibytes / 40)
    assert use["energy_joules"] is None
    assert warnings == (
        {"it used more than its share, 512M of GPU 0; raise --gpu-mem"} if gibibytes < 1 else set()
    )


def test_a_reader_that_has_no_name_yet_is_not_one_of_the_jobs_processes(monkeypatch):
    monkeypatch.setattr(reader, "python_command", lambda *_: ["sh", "-c", "while read line; do :; done"])
    monkeypatch.setattr(sampler, "_spare", [])
    reading = sampler.Sampler([Device("nvidia", 0, "GPU-a")], False, {"timeout": 3600})
    assert reading.ask(False)
    try:
        pid = reading._machine.reader.start()
        assert tree.birth(pid) and pid not in tree.descendants([os.getpid()])
    finally:
        reading.close()


def test_a_container_that_is_still_starting_is_not_read_at_first_and_is_never_idle(monkeypatch):
    order = {
        "spec": {"image": "large"},
        "devices": [Device("nvidia", 0, "GPU-a")._asdict()],
        "settings": {"meter": {"stop_idle": 10}},
    }
    inside, asked, stops, clock = [], [], [], [0]
    supervisor = SimpleNamespace(processes=lambda: [os.getpid()], outside=lambda: inside)
    supervisor.stop = lambda *_: stops.append(clock[0])
    monkeypatch.setattr(meter_module, "time", SimpleNamespace(monotonic=lambda: clock[0], thread_time=int))
    meter = Meter(on_one_node(order=order, supervisor=supervisor, warn=lambda _: None))
    meter._ask = lambda now: asked.append(now) or meter._gauges["GPU-a"].add(now, Reading(utilization=0))
    meter.begin()
    for clock[0] in range(1, 100):
        inside[:] = [os.getpid()] * (clock[0] >= 60)
        meter.tick()
    assert (asked[0], stops[0]) == (5, 69)


@pytest.mark.parametrize(("states", "is_idle"), [("TT", False), ("DT", False), ("ST", True), ("DD", True)])
def test_a_job_is_not_idle_if_it_was_suspended_even_while_it_started_a_child(monkeypatch, states, is_idle):
    order = {
        "spec": {},
        "devices": [Device("nvidia", 0, "GPU-a")._asdict()],
        "settings": {"meter": {"stop_idle": 10}},
    }
    stops, clock = [], [0]
    supervisor = SimpleNamespace(processes=lambda: [0, 1], stop=lambda cause, _: stops.append(cause))
    statuses = [{b"State": state.encode(), b"VmRSS": b"1", b"VmHWM": b"1"} for state in states]
    monkeypatch.setattr(meter_module, "_status", statuses.__getitem__)
    monkeypatch.setattr(meter_module, "time", SimpleNamespace(monotonic=lambda: clock[0], thread_time=int))
    meter = Meter(on_one_node(order=order, supervisor=supervisor, warn=lambda _: None))
    meter._ask = lambda now: meter._gauges["GPU-a"].add(now, Reading(utilization=0))
    meter.begin()
    for clock[0] in range(1, 20):
        meter.tick()
    assert ("idle" in stops) == is_idle
