"""Jobs that 0.1.1 left in the queue run as they were submitted, and their keys still find them."""

import hashlib
import json
import os
import sqlite3
from contextlib import closing

import pytest

from gpuce.home import Home


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@pytest.fixture
def gpuce(make_driver):
    gpuce = make_driver({"GPUCE_PRETEND": "2"})
    gpuce("drain", "local")
    return gpuce


def make_old(gpuce, identity=None):
    """Rewrites the one stored submission as 0.1.1 wrote it. `identity` is what that took the key `k` to mean."""
    gpuce("daemon", "stop")
    with closing(sqlite3.connect(Home(gpuce.environ).store)) as store, store:
        store.execute(
            "UPDATE submissions SET document = json_remove(document, '$.edition', '$.terms.assigned')"
        )
        store.execute("UPDATE submissions SET document = json_remove(document, '$.spec.sandbox.keep_paths')")
        if identity:
            fingerprint = digest([digest([os.getuid(), None, "k"]), identity])
            store.execute("UPDATE submissions SET fingerprint = ?", [fingerprint])
    gpuce("undrain", "local")


def test_a_sweep_keeps_its_text_and_its_log(gpuce):
    log = gpuce.write("log", "earlier\n")
    gpuce.sweep("--max-running", 1, "--stdout", "log", "--param", "n=1,2", "--", "echo", "{n}{id}")
    make_old(gpuce)
    gpuce("wait", "sweep:1")
    assert log.read_text() == "earlier\n1{id}\n2{id}\n"


@pytest.mark.slow
def test_a_line_is_run_by_sh(gpuce):
    gpuce.submit("--commands", "-", input="echo $0")
    make_old(gpuce)
    assert gpuce.output(1) == "sh\n"


@pytest.mark.slow
def test_an_output_is_kept_under_its_bare_name(gpuce):
    gpuce.submit("--output", "d/f", "--", "sh", "-c", "mkdir d; touch d/f")
    make_old(gpuce)
    gpuce("wait", 1)
    assert gpuce.json("output", 1) == ["job-1/f"]


@pytest.mark.slow
def test_a_key_finds_what_the_same_words_meant_then(gpuce):
    gpuce.write("vars", "A=$HOME")
    gpuce.write("list", "echo \\\n  {n}\n")
    words = "--key", "k", "--env-file", "vars", "--commands", "list", "--param"
    jobs = gpuce.sweep(*words, "n=[1,2], 3")
    options = {"key": "k", "env": [["A", "$HOME"]]}
    make_old(gpuce, [[], options, "local", str(gpuce.folder), {"n": ["[1", "2]", " 3"]}, ["echo \\", "{n}"]])
    assert gpuce.sweep(*words, "n=[1,2], 3") == jobs
    assert "which is different" in gpuce.refusal("submit", *words, "n=[1,2], 4")


@pytest.mark.slow
def test_a_job_whose_mask_names_a_display_card_still_gets_it(make_driver, standin):
    standin.set(1, mem_total=2048)
    gpuce = make_driver(standin.environ)
    gpuce("drain", "local")
    gpuce.submit("--", "printenv", "CUDA_VISIBLE_DEVICES", env={"CUDA_VISIBLE_DEVICES": "1"})
    make_old(gpuce)
    assert gpuce.output(1) == "1\n"
