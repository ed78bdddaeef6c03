"""`attach` and `forward` over a link with a round trip of 50 ms, beside `ssh` and `ssh -L`. As root:

GPUCE_TEST_LAB=1 python -m benchmarks.visits [--rounds 7]
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.hosts import PORT, ROUND_TRIP, SSH, SSH_SETTINGS
from benchmarks.snapshot import timed
from tests.support.hosts import sshd_lab
from tests.support.standin import build_library
from tests.support.visiting import address_of

SERVER = (
    "head -c 1000 /dev/urandom > small; head -c 100000 /dev/urandom > script; head -c 20000000 /dev/urandom > large; "
    "exec python3 -c 'import http.server as s, os; s.ThreadingHTTPServer.request_queue_size = 64; "
    """s.test(s.SimpleHTTPRequestHandler, port=os.environ["GPUCE_PORT"], bind="127.0.0.1")'"""
)
# Prints the seconds in which the port $1 serves each case.
BROWSER = """
import json, sys, time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen
def seconds(*names):
    began = time.monotonic()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: urlopen(f"http://127.0.0.1:{sys.argv[1]}/{name}").read(), names))
    return time.monotonic() - began
print(json.dumps({
    "1 kB on a new connection": seconds("small"),
    "60 files of 100 kB, 6 at once": seconds(*["script"] * 60),
    "20 MB": seconds("large"),
}))
"""
SSHS_PORT = 8888


def measure(laptop, rounds):
    job = laptop.submit("--on", "box1", "--", "sh", "-c", SERVER)
    address = address_of(laptop.start("forward", job, "--json"))
    laptop.execute(*SSH.split(), "-L", f"{SSHS_PORT}:127.0.0.1:{address['job_port']}", "box1", "true")

    def browse(port):
        return json.loads(laptop.execute(sys.executable, "-c", BROWSER, port).stdout)

    browse(address["port"])
    pairs = [
        (
            {"a command": timed(laptop, "attach", job, "true"), **browse(address["port"])},
            {"a command": timed(laptop.execute, *SSH.split(), "box1", "true"), **browse(SSHS_PORT)},
        )
        for _ in range(rounds)
    ]
    for case in pairs[0][0]:
        ours, theirs = (median(one[case] for one in side) for side in zip(*pairs, strict=True))
        print(f"{case:32}{ours:.3f} s, ssh {theirs:.3f} s, {ours / theirs:.1f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as library:
        Path(library).chmod(0o755)
        with sshd_lab(build_library(Path(library)), slurm=False) as make, contextlib.closing(make()) as hosts:
            laptop, slow_link = hosts.laptop, Path(__file__).with_name("slow_link.py")
            laptop.spawn(sys.executable, slow_link, PORT, "box1", ROUND_TRIP).stdout.readline()
            laptop.write(laptop.user_home / ".ssh/config", SSH_SETTINGS, 0o600)
            hosts.add("box1")
            print(f"medians of {rounds}")
            measure(laptop, rounds)


if __name__ == "__main__":
    main()
