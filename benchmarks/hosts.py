"""What a host costs over a link with a round trip of 50 ms, beside rsync and a local snapshot. As root, with rsync:

GPUCE_TEST_LAB=1 python -m benchmarks.hosts [--files 2000] [--rounds 7]
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.snapshot import make_project, timed
from gpuce.testing.driver import eventually
from tests.support.hosts import sshd_lab
from tests.support.standin import build_library

JOB = "--gpus", 0, "--", "true"
PORT, ROUND_TRIP = 2201, 0.05
SSH_SETTINGS = f"Host box1\n    HostName 127.0.0.1\n    Port {PORT}\n    HostKeyAlias box1\n"
# The baselines have an open connection too.
SSH = "ssh -o ControlMaster=auto -o ControlPersist=10m -S ~/.ssh/baseline"


def bytes_sent(hosts):
    """All that the laptop has put on the wire to box1, with the headers of TCP and SSH."""
    rows = map(str.split, hosts.lab.admin("cat", "/proc/net/dev").splitlines())
    return next(int(row[9]) for row in rows if row[0] == "box1:")


def cost(hosts, *command):
    """Seconds and bytes. Its job is over before the next thing is measured."""
    before = bytes_sent(hosts)
    seconds = timed(hosts.laptop.execute, *command)
    sent = bytes_sent(hosts) - before
    hosts.laptop("wait", "--all")
    hosts.laptop("--server", "ssh://box1", "wait", "--all")
    return seconds, sent


def measure_submitting(hosts, rounds):
    gpuce = hosts.laptop.program
    commands = {
        "submit --on box1": [*gpuce, "submit", "--on", "box1", *JOB],
        "--server ssh://box1 submit": [*gpuce, "--server", "ssh://box1", "submit", *JOB],
        "submit --snapshot, locally": [*gpuce, "submit", "--snapshot", *JOB],
        "rsync -az, in place": ["rsync", "-az", "--exclude=.git", "-e", SSH, ".", "box1:in-place"],
        "ssh true": [*SSH.split(), "box1", "true"],
    }
    cost(hosts, *commands["ssh true"])
    hosts.laptop("gpus", "--on", "box1")
    for case, count in ("first", 1), ("unchanged", rounds), ("one edit", rounds):
        costs = {name: [] for name in commands}
        # In turns, so that other load on the machine falls on all alike.
        for number in range(count):
            for name, command in commands.items():
                if case == "one edit":
                    hosts.laptop.write("package0/module0.py", f"{name} {number}\n" * 150)
                costs[name].append(cost(hosts, *command))
        medians = {name: [*map(median, zip(*pairs, strict=True))] for name, pairs in costs.items()}
        print(case)
        for name, (seconds, sent) in medians.items():
            ratio = seconds / medians["rsync -az, in place"][0]
            print(f"  {name:27} {seconds:5.2f} s, {ratio:4.1f} times rsync; {sent / 1000:7.1f} kB")
    print("the aims are 1.5 s unchanged, and 200 kB for one edit")


def measure_listing(hosts, rounds):
    laptop = hosts.laptop
    job = laptop.submit("--on", "box1", "--", "sleep", 900)
    laptop.reach(job, "running")

    def listing():
        pairs = [
            (timed(laptop, "ls"), timed(laptop.execute, sys.executable, "-c", "")) for _ in range(rounds)
        ]
        ours, bare = map(median, zip(*pairs, strict=True))
        return f"{ours:.3f} s, {ours / bare:.2f} times a bare Python"

    print(f"ls while the host answers      {listing()}")
    hosts["box1"].cut()
    print(f"ls just after it falls silent  {listing()}")
    eventually(lambda: laptop.show(job)["stale"], "the job to be stale")
    print(f"ls once its job is stale       {listing()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as library:
        Path(library).chmod(0o755)
        with sshd_lab(build_library(Path(library)), slurm=False) as make, contextlib.closing(make()) as hosts:
            laptop = hosts.laptop
            relay = laptop.spawn(
                sys.executable, Path(__file__).with_name("slow_link.py"), PORT, "box1", ROUND_TRIP
            )
            relay.stdout.readline()
            laptop.write(laptop.user_home / ".ssh/config", SSH_SETTINGS, 0o600)
            hosts.add("box1")
            make_project(project := laptop.user_home / "large", options.files)
            hosts.lab.admin("chown", "-R", "alice:", project)
            laptop.folder = project
            print(f"{options.files:,} files; medians of {options.rounds}")
            measure_submitting(hosts, options.rounds)
            measure_listing(hosts, options.rounds)


if __name__ == "__main__":
    main()
