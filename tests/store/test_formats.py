"""Every released format of the store must open, whole. Each file in formats/ is a dump of one, and never changes."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gpuce.home import Home

RELEASED = [1]


@pytest.mark.parametrize("released", RELEASED)
def test_a_released_store_opens_and_its_queue_goes_on(make_driver, released):
    gpuce = make_driver({"GPUCE_PRETEND": "2"})
    home = Home(gpuce.environ)
    home.create()
    with closing(sqlite3.connect(home.store)) as store:
        store.executescript((Path(__file__).parent / f"formats/{released}.sql").read_text())
    for job in 4, 5:
        Path(home.submission_folder(job)).mkdir(parents=True)
        context = {"environ": {"PATH": "/usr/bin:/bin"}, "named": {"NAMED": "kept"}}
        Path(home.context_file(job)).write_text(json.dumps(context))

    jobs = gpuce.json("ls", "--all")
    assert [job["state"] for job in jobs] == [
        "succeeded",
        "failed",
        "failed",
        "waiting",
        "waiting",
        "held",
        "cancelled",
    ]
    assert (jobs[0]["name"], len(jobs[0]["gpus"])) == ("caf\udce9", 2)
    assert (jobs[2]["params"], jobs[2]["exit_code"], jobs[2]["attempts"]) == ({"n": "4"}, 4, 2)
    assert "upgrade" in jobs[3]["reason"] and jobs[4]["reason_code"] == "dependency"
    assert gpuce.json("usage")["total"]["jobs"] == 5
    assert [token["name"] for token in gpuce.json("token", "list")] == ["portal"]

    gpuce("undrain", "local")
    assert (gpuce.output(4), gpuce.output(5)) == ("kept\n", "after\n")
    assert gpuce.submit("--", "true") == 8
