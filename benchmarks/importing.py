"""How fast each format of log is imported, and in how much memory.

    python benchmarks/importing.py [FORMAT...] [--records N...]

Every record is a GPU job, so all are stored. The log is piped, since a million may take gigabytes. Speed is
by the command's own CPU time, beside that of merely reading the same lines in Python.
For flat memory: `python benchmarks/importing.py --records 100000 1000000`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.logs import SAMPLES

IMPORT = sys.executable, "-m", "gpuce", "usage", "import", "--json", "-"
READ = sys.executable, "-c", "import sys\nfor line in sys.stdin: line.split()"


def measure(command, sample, count):
    """Its output, CPU seconds and peak memory in MiB."""
    with tempfile.TemporaryDirectory(prefix="gpuce-") as home:
        environ = {**os.environ, "GPUCE_HOME": home}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environ, **pipes) as process:
            process.stdin.writelines(sample.pieces(range(1, count + 1)))
            process.stdin.close()
            output = process.stdout.read()
            used = os.wait4(process.pid, 0)[2]
    return output, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(SAMPLES))
    parser.add_argument("--records", nargs="+", type=int, default=[100_000])
    options = parser.parse_args()
    for name in options.formats or SAMPLES:
        for count in options.records:
            output, seconds, memory = measure(IMPORT, SAMPLES[name], count)
            assert json.loads(output)["new"] == count, output
            reading = measure(READ, SAMPLES[name], count)[1]
            print(
                f"{name:17}{count:>10,} records{count / seconds:>9,.0f} a second"
                f"{seconds / reading:>6.1f} times reading{memory:>5.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
