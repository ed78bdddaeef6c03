"""A user's script that makes calls with `gpuce.Executor`, for the tests of each kind of target."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

# No file of gpuce's holds these bytes, unless it is a payload or a reply.
SECRET = b"9d1c" * 8
SCRIPT = """
import json, os, sys
import gpuce
from helpers.maths import square

class Diverged(Exception):
    pass

def train(x, secret=None):
    if x < 0:
        raise Diverged(x)
    return square(x), secret

def where():
    return os.getcwd(), sys.executable, os.environ["GPUCE_JOB_ID"]

with gpuce.Executor(**json.loads(sys.argv[1])) as pool:
    large = pool.submit(train, 3, secret=b"9d1c" * 400_000)
    raising, crashing, placed = pool.sweep(lambda f: f(), [lambda: train(-1), os.abort, where])
    assert large.result() == (9, b"9d1c" * 400_000)
    assert type(raising.exception()) is Diverged and "raise Diverged(x)" in str(raising.exception().__cause__)
    assert isinstance(crashing.exception(), gpuce.JobFailed) and "SIGABRT" in str(crashing.exception())
    assert placed.result()[2] == str(placed.job)
    print(json.dumps(placed.result()[:2]))
"""


def make_calls(gpuce, **options):
    """Checks each way in which a call can end. Returns the folder and the Python that one of them had."""
    (gpuce.folder / "helpers").mkdir(exist_ok=True)
    gpuce.write("helpers/maths.py", "def square(x):\n    return x * x\n")
    gpuce.write("main.py", SCRIPT)
    return json.loads(gpuce.execute(sys.executable, "-B", "main.py", json.dumps(options)).stdout)


def files_with_the_secret(folder):
    """A daemon may be deleting other files and folders meanwhile, at which `rglob` would raise."""
    found = []
    for path in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with suppress(FileNotFoundError):
            if path.is_file() and SECRET in path.read_bytes():
                found.append(path)
    return found
