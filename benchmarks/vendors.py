"""What the modules of absent vendors cost a machine that has only NVIDIA's cards, or none.

    python benchmarks/vendors.py

Each round is a new process that finds the devices, reads one and grants it, as a batch job's shepherd does.
"""

import argparse
import statistics
import subprocess
import sys
import time

PROGRAM = """
import os, sys
from gpuce.devices import vendor
from gpuce.devices.machine import Machine

if sys.argv[1] == "nvidia":
    vendor.VENDORS = {"nvidia": vendor.VENDORS["nvidia"]}
machine = Machine(os.environ, {})
first = machine.discover()[:1]
list(map(machine.read, first))
machine.grant(first)
machine.close()
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    seconds = {"nvidia": [], "all": []}
    for _ in range(parser.parse_args().rounds):
        for modules, times in seconds.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", PROGRAM, modules], check=True)
            times.append(time.perf_counter() - started)
    alone, together = map(statistics.median, seconds.values())
    print(f"NVIDIA's module alone  {alone * 1000:6.1f} ms")
    print(f"all vendors' modules   {together * 1000:6.1f} ms  ({together / alone:.2f} times)")


if __name__ == "__main__":
    main()
