"""Commands on a Slurm of 4,800 nodes in 12 partitions, and on a quarter of that.

As root: GPUCE_TEST_LAB=1 python -m benchmarks.slurm_large [RELEASE]
The nodes are declared and never started, so jobs are submitted held. Each gpuce command but the last meets a
daemon that has not yet looked at the cluster. All times include entering the lab.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from gpuce.testing.driver import Driver
from tests.support import lab

SIZES = 1200, 4800
PARTITIONS = 12
ROUNDS = 3
MODELS = "a100", "h100", "l40s", "v100"
ON = "--on", "slurm"
HELD = "--native=--hold", "--", "true"
COMMANDS = {
    "submit": ("submit", *ON, "--queue", "p1", "--gpus", "2", "--gpu-model", "a100", "--time", "1h", *HELD),
    "submit, finding the partition": ("submit", *ON, "--gpu-model", "b200", *HELD),
    "gpus": ("gpus", *ON),
    "doctor": ("doctor", *ON),
    "glue": ("glue", "--site", "S", *ON),
}


def site(size):
    """Every node is in six partitions, and the last few have a model and a partition of their own."""
    each = size // PARTITIONS
    lines = ["SlurmdTimeout=0", "AccountingStorageTRES=gres/gpu"]
    for part in range(PARTITIONS):
        model = "b200" if part == PARTITIONS - 1 else MODELS[part % len(MODELS)]
        addresses = ",".join(["127.0.0.1"] * each)
        lines.append(
            f"NodeName=r{part}n[1-{each}] NodeAddr={addresses} Port={20000 + part * each}-{19999 + (part + 1) * each} "
            f"State=IDLE Gres=gpu:{model}:8 Features={model},rack{part}"
        )
    racks = PARTITIONS - 1
    for part in range(racks):
        reached = ",".join(f"r{(part + step) % racks}n[1-{each}]" for step in range(6))
        lines.append(f"PartitionName=p{part} Nodes={reached} MaxTime=1-00:00:00")
    return [*lines, f"PartitionName=new Nodes=r{racks}n[1-{each}]"]


def seconds(work, *arguments):
    began = time.monotonic()
    work(*arguments)
    return time.monotonic() - began


def measure(slurm, size):
    slurm.restart(*site(size))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        gpuce = Driver(Path(folder), prefix=slurm.user)
        gpuce.configure("[targets.slurm]\n")

        def cold(command):
            gpuce("daemon", "stop")
            gpuce("run", "--on", "local", "--gpus", "0", "--", "true")
            return seconds(gpuce, *command)

        plain = "sbatch", "--hold", "--partition=p1", "--gres=gpu:a100:2", "--wrap=true"
        times = {"plain sbatch": [seconds(gpuce.execute, *plain) for _ in range(ROUNDS)]}
        times |= {name: [cold(command) for _ in range(ROUNDS)] for name, command in COMMANDS.items()}
        gpuce(*COMMANDS["submit"])
        times["submit, once more"] = [seconds(gpuce, *COMMANDS["submit"]) for _ in range(ROUNDS)]
        gpuce("daemon", "stop")
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    with lab.slurm(sys.argv[1] if sys.argv[1:] else lab.SLURM_RELEASES[0]) as slurm:
        small, large = (measure(slurm, size) for size in SIZES)
    for name, took in large.items():
        growth = f"{took / small[name]:.1f} times that on {SIZES[0]:,}"
        ratio = f", and {took / large['plain sbatch']:.0f} times sbatch's" * name.startswith("submit")
        print(f"{name}: {took:.3f} s on {SIZES[1]:,} nodes, {growth}{ratio}")


if __name__ == "__main__":
    main()
