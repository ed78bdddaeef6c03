"""The real policy beside greedy packing, on other seeds than those on which its defaults were chosen."""

import pytest

from benchmarks.simulator import WORKLOADS, gpuce, simple, simulate, workload
from gpuce.targets.local.dispatcher import LocalSettings


@pytest.mark.slow
@pytest.mark.parametrize("with_limits", WORKLOADS.values(), ids=WORKLOADS)
def test_it_packs_nearly_as_well_as_greedy_and_runs_more_large_jobs(with_limits):
    weeks = [workload(seed, 1.1, with_limits) for seed in range(5, 10)]

    def totals(policy):
        runs = [simulate(jobs, policy()) for jobs in weeks]
        large = sum(job.shape.need.gpus == 8 for _, started, _ in runs for job in started)
        return sum(used for used, _, _ in runs), large

    used, large = totals(lambda: gpuce(LocalSettings().max_passes))
    greedy_used, greedy_large = totals(lambda: simple(overtake=True))
    assert used >= 0.95 * greedy_used
    assert large > 2 * greedy_large
