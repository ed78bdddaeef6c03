import pytest

from gpuce.cli.receipts import chart
from gpuce.daemon.usageview import hints, usage_view
from gpuce.model.job import JobSpec, Principal, StoredJob, Submission
from gpuce.store.usage import holdings_of


def job_of(**options):
    spec = JobSpec(**options)
    submission = Submission(
        id=1, count=1, sweep=False, owner=Principal(0), spec=spec, submitted_at=0, tag="t"
    )
    return StoredJob(id=1, submission=submission, name="x")


def card(mean, seconds=100, **more):
    return {"measured_seconds": seconds, "mean_utilization": mean, "peak_utilization": mean, **more}


def receipt(*devices):
    return {"started_at": 0, "ended_at": 100, "seconds": 100, "devices": list(devices)}


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([card(0.9), card(0.8)], []),
        ([card(0.9), card(0), card(0), card(0.01)], ["asked for 4 GPUs and used 1"]),
        ([card(0)], ["asked for 1 GPU and used none"]),
        ([card(0.04)], ["its GPU was busy only 4% of the time; is it waiting for data or for the CPU?"]),
        ([card(0.9, peak_memory_bytes=2 << 30)], ["asked for 24G of GPU memory and used 2G"]),
        ([card(0.1, share=0.3, peak_memory_bytes=30 << 30)], ["asked for 24G of GPU memory and used 30G"]),
        ([card(0.5, 7200, idle_seconds=3600)], ["it did nothing on a GPU for its last 1h"]),
        ([card(0.9), card(None, 0)], []),
        ([card(0, 0.5)], []),
    ],
)
def test_a_hint_is_given_only_where_the_readings_bear_it_out(devices, expected):
    assert hints(JobSpec(gpu_mem=24 << 30), devices, running=False) == expected


def test_devices_that_no_meter_saw_are_held_but_not_measured():
    for unseen in receipt(), receipt({}, {"model": None, "kind": None}):
        usage = usage_view(job_of(gpus=2), [unseen])
        assert (usage["gpu_seconds"], usage["mean_utilization"], usage["hints"]) == (200, None, [])
        assert usage["unknown"]["energy_joules"] == "no reading of it was saved"
    (held,) = holdings_of(job_of(nodes=3), receipt(card(0.5)))
    assert (held.devices, held.measured_seconds, held.used_seconds) == (3, 100, 50)


def test_part_of_a_shared_card_is_charged_as_that_part():
    (held,) = holdings_of(job_of(), receipt(card(0.6, share=0.25)))
    assert (held.devices, held.measured_seconds, held.used_seconds) == (0.25, 25, 25)


def test_the_chart_tells_idle_from_low_and_from_unmeasured():
    assert chart([0, 2, None, 50, 100]) == "▁▂ ▅█"
    assert chart([100] * 60 + [0] * 60) == "█" * 20 + "▁" * 20
