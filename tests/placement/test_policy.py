from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuce.model.device import Device, Need
from gpuce.placement.policy import HeldResources, NodeState, Shape, Waiting, place

CPUS, MEM = 16, 64


def machine(*models):
    return [Device("nvidia", index, f"GPU-{index}", model, 40 << 30) for index, model in enumerate(models)]


EIGHT = machine(*["A100"] * 8)
MIXED = machine(*["A100"] * 5, *["H100"] * 3)


def shape(gpus, model=None, devices=EIGHT, **rest):
    need = Need(gpus, model)
    return Shape(need, frozenset(device.uuid for device in devices if need.suits(device)), **rest)


def starts(shapes, holdings=(), devices=EIGHT, max_passes=0):
    waiting = [Waiting(job, one) for job, one in enumerate(shapes)]
    plan = place(waiting, NodeState(devices, holdings, CPUS, MEM), 0, max_passes)
    return {job: [device.index for device in chosen] for job, chosen in plan.starts.items()}


def test_a_job_passes_a_reservation_only_if_it_ends_in_time():
    later = [shape(1), shape(1, duration=101), shape(1, duration=100)]
    assert starts([shape(8), *later], [HeldResources(("GPU-0",), until=100)], max_passes=8) == {3: [1]}


def test_where_no_limit_is_known_a_bounded_number_pass():
    assert list(starts([shape(8), *[shape(1)] * 5, shape(0)], [HeldResources(("GPU-0",))], max_passes=2)) == [
        1,
        2,
        6,
    ]


def test_a_card_that_an_outsider_holds_does_not_freeze_the_queue():
    assert starts([shape(8), shape(1)], devices=EIGHT[1:]) == {1: [1]}


def test_a_job_gets_one_model_and_leaves_what_another_needs():
    assert starts([shape(3, devices=MIXED)], [HeldResources(("GPU-0", "GPU-1", "GPU-2"))], MIXED) == {
        0: [5, 6, 7]
    }
    assert starts([shape(1, devices=MIXED), shape(5, "a100", MIXED)], devices=MIXED) == {
        0: [5],
        1: [0, 1, 2, 3, 4],
    }


def shapes(durations):
    return st.builds(
        lambda request, **rest: shape(*request, MIXED, **rest),
        st.sampled_from([(0, None), (1, None), (1, None), (2, None), (8, None), (1, "h100"), (4, "a100")]),
        cpus=st.sampled_from([0, 0, 4, 12]),
        mem=st.sampled_from([0, 0, 40]),
        duration=durations,
    )


def simulate(workload, max_passes):
    """Runs jobs, each a shape and a true length, to the end. Yields the time, the holdings and each plan."""
    waiting = {job: Waiting(job, one) for job, (one, _) in enumerate(workload)}
    running, now = [], 0
    while waiting:
        plan = place(
            list(waiting.values()),
            NodeState(MIXED, [held for _, held in running], CPUS, MEM),
            now,
            max_passes,
        )
        for job, devices in plan.starts.items():
            one, length = workload[job]
            held = HeldResources(
                tuple(device.uuid for device in devices), one.cpus, one.mem, now + one.duration
            )
            running.append((now + min(length, one.duration), held))
            del waiting[job]
        if plan.reservation:
            first = waiting[plan.reservation.job]
            waiting[first.id] = first._replace(passes=first.passes + len(plan.passing))
        yield now, [held for _, held in running], plan
        assert running, "the machine is empty and a job still waits"
        now = min(end for end, _ in running)
        running = [(end, held) for end, held in running if end > now]


def workloads(durations):
    return st.lists(st.tuples(shapes(durations), st.integers(1, 50)), min_size=5, max_size=25)


@settings(max_examples=150)
@given(workloads(st.sampled_from([inf, 10, 40])), st.integers(0, 3))
def test_every_job_starts_once_with_what_it_asked_for_and_nothing_is_given_twice(workload, max_passes):
    started, passes = [], [0] * len(workload)
    for _, holdings, plan in simulate(workload, max_passes):
        uuids = [uuid for held in holdings for uuid in held.uuids]
        assert len(uuids) == len(set(uuids))
        assert sum(held.cpus for held in holdings) <= CPUS and sum(held.mem for held in holdings) <= MEM
        for job, devices in plan.starts.items():
            wanted = workload[job][0]
            assert len(devices) == wanted.need.gpus and {device.uuid for device in devices} <= wanted.suitable
        started += plan.starts
        if plan.reservation:
            passes[plan.reservation.job] += len(plan.passing)
    assert sorted(started) == list(range(len(workload)))
    assert max(passes) <= max_passes


@settings(max_examples=150)
@given(workloads(st.sampled_from([5, 10, 40])))
def test_with_time_limits_a_reservation_is_always_kept(workload):
    promised = {}
    for now, _, plan in simulate(workload, max_passes=8):
        assert all(now <= promised.get(job, inf) for job in plan.starts)
        if plan.reservation:
            promised[plan.reservation.job] = min(plan.reservation.at, promised.get(plan.reservation.job, inf))
