"""`--pack` on the lab's Slurm, beside gpuce without it, Parsl and dask-jobqueue, each from cold. As root:

    GPUCE_TEST_LAB=1 python -m benchmarks.packing [--rounds 3] [--unpacked 1000]

It installs the peers from PyPI the first time, in an environment of their own. It fails if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from gpuce.testing.driver import Driver, eventually
from tests.support import lab
from tests.support.standin import Standin, build_library

PEERS = lab.CACHE / "pools"
RELEASES = "parsl==2026.11.30", "dask-jobqueue==0.9.0", "dask==2026.11.0", "distributed==2026.11.0"
GPUS, NODES = 8, ("n1", "n2")
TRIVIAL, SHORT = 1000, 200
# A peer's workers may have an allocation each, as gpuce's do, or share one on each node.
SHAPES = ("usual", GPUS), ("tuned", GPUS), ("tuned", len(NODES))
POOLS = [(peer, *shape) for peer in ("parsl", "dask") for shape in SHAPES]


def install_peers():
    if not (PEERS / "bin/pip").exists():
        # The lab's user must be able to run its Python.
        subprocess.run(["/usr/bin/python3", "-m", "venv", PEERS], check=True)
    subprocess.run([PEERS / "bin/pip", "install", "-qq", *RELEASES], check=True)


class Course:
    """Each run has a new folder, no daemon, and an empty Slurm."""

    def __init__(self, slurm, folder):
        self._slurm, self._folder = slurm, folder
        library = build_library(folder)
        for node in NODES:
            (folder / node).mkdir()
            Standin(library, folder / node, GPUS // len(NODES))
        table = f"{folder}/$SLURMD_NODENAME/nvml-table.txt"
        self._setup = f"export LD_LIBRARY_PATH={library} NVML_STANDIN_TABLE={table}"

    def gpuce(self, count, command, *options):
        gpuce = self._driver()
        gpuce.configure(f'[targets.slurm]\nsetup = ["{self._setup}"]\n')
        sweep = "--param", f"n=1..{count}", "--name", "job{n}"
        # A state folder's first batch job compiles the shepherd, as pip has compiled the peers.
        gpuce("wait", gpuce.submit("--on", "slurm", "--", "true"))
        gpuce("daemon", "stop")
        began = time.time()
        gpuce("submit", "--on", "slurm", "--wait", *sweep, *options, "--", *command)
        seconds = time.time() - began
        jobs = gpuce.json("ls", "--all")[1:]
        assert [job["state"] for job in jobs] == ["succeeded"] * count
        assert all(job["gpus"][0]["uuid"] for job in jobs), "the cards were not checked"
        gpuce.close()
        return seconds

    def peer(self, *pool):
        """The seconds from its start, and from the end of its imports."""
        script = Path(__file__).resolve().with_name("packing_peers.py")
        driver, path = self._driver(), f"{PEERS}/bin:/usr/bin:/bin"
        began = time.time()
        done = driver.execute("env", f"PATH={path}", "python", script, *pool, TRIVIAL, "true")
        imported, ended = map(float, done.stdout.split())
        return ended - began, ended - imported

    def _driver(self):
        eventually(lambda: not self._slurm.admin("squeue", "--noheader"), "Slurm's queue to empty")
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        folder.chmod(0o777)
        return Driver(folder, prefix=self._slurm.user)


def spread(times):
    return f"{median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"


def measure(course, options):
    """Prints the figures, and yields each target with whether it was met."""
    pack = "--pack", GPUS
    packed, short, peers = [], [], defaultdict(list)
    for _ in range(options.rounds):
        packed.append(course.gpuce(TRIVIAL, ["true"], *pack))
        for pool in POOLS:
            peers["{} with {} settings in {} allocations".format(*pool)].append(course.peer(*pool))
        short.append(course.gpuce(SHORT, ["sleep", "1"], *pack))
    unpacked = course.gpuce(options.unpacked, ["true"]) * TRIVIAL / options.unpacked

    ours, ideal = median(packed), SHORT / GPUS
    print(f"{TRIVIAL:,} trivial jobs\n  packed: {spread(packed)}")
    scaled = f", scaled from {options.unpacked} jobs" * (options.unpacked != TRIVIAL)
    print(f"  not packed: {unpacked:.1f} s{scaled}, {unpacked / ours:.1f} times as long")
    for peer, pairs in peers.items():
        whole, after_imports = zip(*pairs, strict=True)
        ratio = f"{median(whole) / ours:.2f} times as long; {median(after_imports):.1f} s after its imports"
        print(f"  {peer}: {spread(whole)}, {ratio}")
    print(f"{SHORT} jobs of a second, packed: {spread(short)}, {median(short) / ideal:.2f} times the ideal")

    yield "10 times the rate without packing", unpacked >= 10 * ours
    for peer, pairs in peers.items():
        yield f"no slower than {peer}", ours <= median(pair[0] for pair in pairs)
    yield "within 25% of the ideal", median(short) <= 1.25 * ideal


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--unpacked", type=int, default=TRIVIAL, help="how many jobs to run without packing")
    options = parser.parse_args()
    install_peers()
    with tempfile.TemporaryDirectory() as folder, lab.running("slurm") as slurm:
        Path(folder).chmod(0o755)
        missed = [target for target, is_met in measure(Course(slurm, Path(folder)), options) if not is_met]
    print("\n".join(f"missed: {target}" for target in missed) or "every target was met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
