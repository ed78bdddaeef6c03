"""`gpuce ls` on a terminal, in a pipe and for a spreadsheet."""

import csv
import io
import json
import os
import pty
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from rich.cells import cell_len

import gpuce as package
from gpuce.api import calls
from gpuce.cli import main
from gpuce.cli.listingtable import listing_table
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused
from gpuce.testing.driver import Driver
from tests.conftest import open_folder
from tests.support.jobs import gated
from tests.support.service import serving
from tests.support.terminal import lines_on_terminal

TRAIN = """case $1 in
  1e-3) echo '{"acc": 9, "val": {"loss": -0.25}, "name": "=1+1"}' ;;
  0.01) echo '{"acc": 10, "val": {"loss": 2}}' ;;
  *) exit 3 ;;
esac > "$GPUCE_RESULT"
"""


@pytest.fixture(scope="module")
def week():
    """An ended sweep of 1 to 3, an ended job 4, job 5 that runs, and a sweep of 6 to 205 that waits for it."""
    with open_folder() as folder:
        gpuce = Driver(folder, {"GPUCE_PRETEND": "2"})
        try:
            gpuce.write("train.sh", TRAIN)
            gpuce.sweep("--param", "lr=0.01,-5,1e-3", "--", "sh", "train.sh", "{lr}")
            gpuce.submit("--gpus", 0, "--name", "\x1b[2J" + "長い名前" * 20, "--", "true")
            gpuce("wait", "1-4", status=1)
            gpuce.reach(gpuce.submit("--gpus", 2, *gated()), "running")
            gpuce.sweep("--param", "n=1..200", "--", "sh", "train.sh", "{n}")
            yield gpuce
        finally:
            gpuce.close()


@pytest.fixture
def ls(week, monkeypatch, capsys):
    """Runs it in this process, which is far quicker, and returns its output and its errors."""
    for name, value in {**week.environ, "COLUMNS": "80", "LINES": "24", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)

    def run(*words, terminal=False, status=0):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
        assert main(["ls", *words]) == status
        return capsys.readouterr()[status != 0]

    return run


def first_words(text):
    return [line.split()[0] for line in text.splitlines() if not line.startswith(" ")]


def test_on_a_terminal_a_sweep_is_one_row_and_unfinished_work_is_first(week):
    lines = lines_on_terminal(week, "ls")
    text = "\n".join(lines)
    assert first_words(text) == ["ID", "5", "sweep:6", "4", "sweep:1"]
    assert max(map(cell_len, lines)) <= 80 and "\x1b" not in text
    words = " ".join(text.split())
    assert "sweep:6 train.sh waiting 1 - 200 waiting; " in words and "1 failed, 2 succeeded" in words
    assert " running 2 " in words and "on GPU 0,1" in words


@pytest.mark.parametrize(
    ("changes", "columns", "note"),
    [
        ({}, 120, "8 running, 67 waiting, 5 failed, 120 succeeded; about 4h20m left"),
        ({}, 80, "125/200, 5 failed; about 4h20m left"),
        ({"target": "slurm"}, 80, "125/200, 5 failed; ~4h20m left"),
        ({"name": "train_" * 9, "left_at_most": True}, 80, "125/200, 5 failed; <4h20m left"),
        ({"counts": {"waiting": 200}, "seconds_left": None}, 80, "200 waiting; it waits and waits and wai…"),
    ],
)
def test_a_sweeps_note_is_shortened_to_keep_it_on_one_line(week, monkeypatch, changes, columns, note):
    monkeypatch.setenv("COLUMNS", str(columns))
    with SocketConnection(week.environ) as connection:
        row = connection.call(calls.LISTING, calls.listing_params())["rows"][1]
    counts = {"running": 8, "waiting": 67, "failed": 5, "succeeded": 120}
    row["sweep"] |= {"counts": counts, "seconds_left": 15600, "left_at_most": False}
    row["sweep"] |= {"reason": "it waits" + " and waits" * 9, **changes}
    [[line]] = listing_table([row], None, None, shared=False).rows
    assert line.endswith(f"  {note}")


def test_an_opened_sweep_says_once_why_its_jobs_wait(week):
    with SocketConnection(week.environ) as connection:
        page = connection.call(calls.LISTING, calls.listing_params(calls.job_filter(["sweep:6"])))
    page["sweep"]["reason"] = "needs 1 GPU; starts within 2h"
    for row, reason in zip(page["rows"], ["needs 1 GPU", "needs 1"], strict=False):
        row["job"]["reason"] = reason
    table = listing_table(page["rows"][:2], page["sweep"], None, shared=False)
    assert ["needs" in line for [line] in table.rows] == [False, True]


def test_in_a_pipe_each_job_has_a_row_with_the_same_columns(ls):
    header, *rows = ls("--all").splitlines()
    assert header.split() == ["ID", "NAME", "STATE", "ON", "GPUS", "TIME", "NOTE"]
    assert len(rows) == 205 and rows[4].split()[:5] == ["5", "sh", "running", "local", "#0,1"]


def test_an_opened_sweep_has_columns_for_parameters_and_results(ls):
    title, header, *rows = ls("sweep:1", "--sort", "-acc", terminal=True).splitlines()
    assert title == "sweep:1 (train.sh), 3 jobs: 1 failed, 2 succeeded"
    assert header.split() == ["ID", "STATE", "TIME", "lr", "acc", "val.loss", "name", "NOTE"]
    assert first_words("\n".join(rows)) == ["1", "3", "2"]
    assert rows[1].split()[3:] == ["1e-3", "9", "-0.25", "=1+1"] and "status 3" in rows[2]
    assert first_words(ls("--state", "failed", terminal=True)) == ["ID", "2"]


def test_sorting_takes_numbers_as_numbers_and_puts_jobs_without_the_key_last(ls):
    for key, order in {"acc": "312", "-acc": "132", "lr": "231", "-lr": "132", "val.loss": "312"}.items():
        assert first_words(ls("sweep:1", "--sort", key))[1:] == list(order)
    assert [job["id"] for job in json.loads(ls("--json", "--sort", "-n"))][:3] == [205, 204, 203]
    complaint = ls("sweep:1", "--sort", "-acu", status=2)
    assert "they have 'lr', 'acc', 'val.loss', 'name'; did you mean acc?" in complaint
    assert "expected one argument" in ls("--sort", "--csv", status=2)
    assert "sort by what?" in ls("--sort", "-", status=2)


def test_csv_keeps_negative_numbers_and_disarms_formulas(ls):
    rows = list(csv.DictReader(io.StringIO(ls("1-4", "--csv", "--sort", "lr"))))
    assert [
        [row[title] for title in ("id", "name", "lr", "val.loss", "result.name")] for row in rows[:3]
    ] == [
        ["2", "train.sh", "-5", "", ""],
        ["3", "train.sh", "1e-3", "-0.25", "'=1+1"],
        ["1", "train.sh", "0.01", "2", ""],
    ]
    assert rows[3]["name"].isprintable() and rows[0]["exit_code"] == "3"
    assert "cannot go with --json" in ls("--csv", "--json", status=2)


def test_jobs_are_chosen_by_target_and_a_backward_range_is_named(ls, week):
    assert first_words(ls("--on", "local", terminal=True)) == ["ID", "5", "sweep:6", "4", "sweep:1"]
    assert ls("--on", "slurm") == "no pretend jobs\n"
    assert ls("--on", "slurm", terminal=True) == "no pretend jobs on slurm\n"
    assert "runs backwards; write 3-5" in ls("5-3", status=2)
    assert "there is no pretend job 999" in ls("999", terminal=True, status=2)
    client = package.Client()
    assert [job.id for job in client.jobs(sweep=2, on="local")] == [1, 2, 3]
    assert client.jobs(on="slurm") == []


def test_python_sorts_as_the_command_does(ls):
    client = package.Client()
    assert [job.id for job in client.jobs(sweep=1, sort="-acc")] == [1, 3, 2]
    with pytest.raises(Refused, match="did you mean acc"):
        client.jobs(sweep=1, sort="acu")
    with pytest.raises(Refused, match="give it to `sweep`"):
        client.submit(["true"], params="runs.csv")


def test_over_rest_it_shows_the_same(ls, week, monkeypatch):
    asked = [("sweep:1", "--sort", "-acc"), ("1-4", "--csv"), ("--on", "local", "--state", "failed")]
    local, token = [ls(*words, terminal=True) for words in asked], week("token", "create").stdout
    with serving(week) as url:
        monkeypatch.delenv("GPUCE_PRETEND")
        monkeypatch.setenv("GPUCE_SERVER", url)
        monkeypatch.setenv("BEARER_TOKEN", token)
        assert [ls(*words, terminal=True) for words in asked] == local


@pytest.mark.parametrize("columns", [60, 80, 120])
@pytest.mark.parametrize("sort_key", [None, "k29"])
def test_the_widest_of_everything_still_fits(ls, week, monkeypatch, columns, sort_key):
    monkeypatch.setenv("COLUMNS", str(columns))
    with SocketConnection(week.environ) as connection:
        row = connection.call(calls.LISTING, calls.listing_params(calls.job_filter(["4"])))["rows"][0]
    row["job"] |= {
        "user": "u" * 32,
        "host": "h" * 60,
        "reason": "理由" * 500,
        "params": {"p" * 40: "値" * 40},
        "result": {f"k{n}": n / 7 for n in range(30)},
        "request": {"gpus": 2, "nodes": 2},
    }
    table = listing_table([{**row, "id": 1234567}], None, sort_key, shared=True)
    assert max(map(cell_len, table.lines())) <= columns
    header, cells = table.above[0].split(), table.rows[0][0].split()
    assert header[:2] == ["ID", "USER"] and cells[0] == "1234567"
    if sort_key:
        assert "k29" in header and "--csv" in " ".join(table.below)
    else:
        assert cells[header.index("GPUS")] == "4"


def test_a_full_screen_keeps_the_unfinished_and_a_few_that_have_ended(gpuce, monkeypatch, capsys):
    for name, value in {**gpuce.environ, "LINES": "12", "COLUMNS": "200", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    gpuce("drain", "local")
    client = package.Client()
    jobs = [client.submit(["true"]) for _ in range(20)]
    client.cancel(jobs[:8])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["ls"]) == 0
    *lines, last = capsys.readouterr().out.splitlines()
    assert first_words("\n".join(lines))[1:] == list(map(str, [*range(9, 21), 8, 7, 6, 5, 4]))
    assert last == "and 3 cancelled; `gpuce ls --all` lists every job"


def test_watching_follows_changes_and_waits_for_the_key_to_sort_by(week):
    ours, theirs = pty.openpty()
    words = "ls", "sweep:6", "--watch", "--sort", "acc"
    with week.start(*words, stdout=theirs, env={"LINES": "12", "COLUMNS": "80"}) as watcher:
        os.close(theirs)
        try:
            shown = b""
            while b"they have 'n'" not in shown:
                shown += os.read(ours, 4096)
            week("hold", 6)
            while b"1 held" not in shown:
                shown += os.read(ours, 4096)
        finally:
            watcher.send_signal(signal.SIGINT)
            week("release", 6)
    os.close(ours)
    assert watcher.returncode == 130
    assert max(screen.count(b"\n") for screen in shown.split(b"\x1b[H")) < 12


def test_a_listing_with_a_cursor_waits_for_a_change(week):
    with SocketConnection(week.environ) as connection, ThreadPoolExecutor() as threads:
        params = calls.listing_params(calls.job_filter(["205"]))
        params["cursor"] = connection.call(calls.LISTING, params)["cursor"]
        assert connection.call(calls.LISTING, {**params, "timeout": 0.1})["cursor"] == params["cursor"]
        waiting = threads.submit(connection.call, calls.LISTING, {**params, "timeout": calls.LONGEST_WAIT})
        assert not wait([waiting], timeout=1).done
        week("hold", 205)
        changed = waiting.result()
        week("release", 205)
    assert changed["cursor"] != params["cursor"] and changed["rows"][0]["job"]["state"] == "held"


def test_a_control_takes_the_filter_of_a_listing(week):
    with SocketConnection(week.environ) as connection:
        assert connection.control("hold", calls.job_filter(search="TRAIN", target="slurm"))["count"] == 0
        assert connection.control("hold", calls.job_filter(search="other"))["count"] == 0
        for verb in "hold", "release":
            wanted = calls.job_filter(["1-9"], search="TRAIN", target="local")
            assert connection.control(verb, wanted)["changed"] == ["6-9"]
        with pytest.raises(Refused, match="empty search"):
            connection.control("hold", calls.job_filter(search=""))
