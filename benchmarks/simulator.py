"""Drives the real placement policy with seeded workloads, beside first-come and greedy packing.

    python benchmarks/simulator.py --chart docs/waits.svg

Eight GPUs get more work than they can do for a week, so that what counts is how well each policy packs.
Waits are measured on a second week that is 80% full. Most jobs need one GPU, and some up to all eight.
"""

import argparse
import heapq
import random
from collections import Counter, defaultdict
from math import inf
from statistics import mean
from typing import NamedTuple

from gpuce.model.device import Device, Need
from gpuce.placement.policy import HeldResources, NodeState, Shape, Waiting, place
from gpuce.targets.local.dispatcher import LocalSettings

CARDS = [Device("simulated", index, str(index)) for index in range(8)]
ALL = frozenset(card.uuid for card in CARDS)
SIZES = {1: 70, 2: 17, 4: 10, 8: 3}
WEEK = 7 * 86400
# The part of the jobs that state a time limit.
WORKLOADS = {"all have limits": 1.0, "half have limits": 0.5, "none has a limit": 0.0}


class Job(NamedTuple):
    id: int
    arrives: float
    runs: float
    shape: Shape


def workload(seed, load, with_limits):
    chance, jobs, now = random.Random(seed), [], 0.0
    while now < WEEK:
        gpus = chance.choices(list(SIZES), list(SIZES.values()))[0]
        runs = min(chance.lognormvariate(7.3, 1), 12 * 3600)
        # People round their limits up, and generously.
        limit = next(
            hours * 3600 for hours in (0.5, 1, 2, 4, 8, 16, 48) if hours * 3600 >= runs * chance.uniform(1, 2)
        )
        jobs.append(
            Job(
                len(jobs),
                now,
                runs,
                Shape(Need(gpus), ALL, duration=limit if chance.random() < with_limits else inf),
            )
        )
        work = 2440 * sum(size * part for size, part in SIZES.items()) / 100
        now += chance.expovariate(load * len(CARDS) / work)
    return jobs


def simple(overtake):
    def choose(waiting, holdings, now):
        free = sorted(ALL.difference(*(holding.uuids for holding in holdings)))
        starts = {}
        for job in waiting:
            if (gpus := job.shape.need.gpus) <= len(free):
                starts[job.id], free = free[:gpus], free[gpus:]
            elif not overtake:
                break
        return starts

    return choose


def gpuce(max_passes):
    passes = Counter()

    def choose(waiting, holdings, now):
        # Like the daemon, it shows placement only the head of each shape's lane.
        lanes = Counter()
        heads = [job for job in waiting if lanes.update([job.shape]) or lanes[job.shape] <= len(CARDS) + 1]
        plan = place(
            [Waiting(job.id, job.shape, passes[job.id], job.arrives) for job in heads],
            NodeState(CARDS, holdings, 1, 1),
            now,
            max_passes,
        )
        passes.update(job for passed in plan.passing.values() for job in passed)
        return {job: [card.uuid for card in cards] for job, cards in plan.starts.items()}

    return choose


def simulate(jobs, choose):
    """The utilisation over the week, and each started job's wait."""
    arriving, waiting, running, waits, busy = list(reversed(jobs)), {}, [], {}, 0.0
    while (now := min(arriving[-1].arrives if arriving else inf, running[0][0] if running else inf)) < WEEK:
        if running and running[0][0] == now:
            heapq.heappop(running)
        else:
            job = arriving.pop()
            waiting[job.id] = job
        if sum(len(holding.uuids) for _, holding in running) == len(CARDS):
            continue
        for number, uuids in choose(list(waiting.values()), [holding for _, holding in running], now).items():
            job = waiting.pop(number)
            heapq.heappush(
                running, (now + job.runs, HeldResources(tuple(uuids), until=now + job.shape.duration))
            )
            waits[job] = now - job.arrives
            busy += len(uuids) * (min(now + job.runs, WEEK) - now)
    return busy / (len(CARDS) * WEEK), waits, list(waiting.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--max-passes", type=int, default=LocalSettings().max_passes)
    parser.add_argument("--chart", metavar="SVG")
    options = parser.parse_args()
    policies = {
        "first come": lambda: simple(False),
        "greedy": lambda: simple(True),
        "gpuce": lambda: gpuce(options.max_passes),
    }
    waits = defaultdict(list)
    print(
        f"{'':18}{'':12}{'utilisation':>12}{'of greedy':>11}{'8-GPU jobs run':>16}{'mean wait':>11}{'longest':>9}"
    )
    for name, with_limits in WORKLOADS.items():
        rows = {}
        for policy, make in policies.items():
            full = [simulate(workload(seed, 1.1, with_limits), make()) for seed in range(options.seeds)]
            usual = [simulate(workload(seed, 0.8, with_limits), make()) for seed in range(options.seeds)]
            hours = [(job, wait / 3600) for _, started, _ in usual for job, wait in started.items()]
            hours += [(job, (WEEK - job.arrives) / 3600) for _, _, left in usual for job in left]
            for job, wait in hours:
                waits[policy, job.shape.need.gpus].append(wait)
            big = sum(job.shape.need.gpus == 8 for _, started, _ in full for job in started)
            rows[policy] = mean(run[0] for run in full), big, [wait for _, wait in hours]
        for policy, (used, big, hours) in rows.items():
            figures = (
                f"{used:12.1%}{used / rows['greedy'][0]:11.1%}{big:16}{mean(hours):9.1f} h{max(hours):7.0f} h"
            )
            print(f"{name:18}{policy:12}{figures}")
    if options.chart:
        with open(options.chart, "w") as file:
            file.write(chart(waits, list(policies)))


def chart(waits, policies):
    """Bars for the mean wait, and a mark for the longest."""
    colours = dict(zip(policies, ("#8c959f", "#d4a72c", "#0969da"), strict=True))
    scale = 440 / max(map(max, waits.values()))
    parts = [
        '<text x="10" y="22" font-weight="bold">Hours of waiting at 80% load: mean (bar) and longest (mark)</text>'
    ]
    for row, gpus in enumerate(SIZES):
        parts.append(f'<text x="10" y="{78 + row * 76}">{gpus} GPU{"s" * (gpus > 1)}</text>')
        for line, policy in enumerate(policies):
            y, usual, longest = 44 + row * 76 + line * 20, mean(waits[policy, gpus]), max(waits[policy, gpus])
            parts.append(
                f'<text x="150" y="{y + 13}" text-anchor="end">{policy}</text>'
                f'<path d="M160 {y + 8}h{longest * scale:.0f}m0 -6v12" stroke="{colours[policy]}"/>'
                f'<rect x="160" y="{y}" width="{max(usual * scale, 1):.0f}" height="16" fill="{colours[policy]}"/>'
                f'<text x="{168 + longest * scale:.0f}" y="{y + 13}">{usual:.1f} / {longest:.0f}</text>'
            )
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="700" height="350" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="700" height="350" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    main()
