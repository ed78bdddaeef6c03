"""One user's requests and files against the others, on the system daemon."""

import json
import os
import pty
import subprocess
import sys

import pytest

from gpuce.testing.driver import eventually

PRELUDE = """
import json, os, socket, sys
import gpuce
from gpuce.api import calls
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import Refused
from gpuce.submitting import submission

daemon = SocketConnection()
call = daemon.call

def job(**parts):
    return {**submission(os.environ, command=["true"], options={"gpus": 0}), **parts}

def page(**wanted):
    return call(calls.JOBS, {**calls.job_filter(), "after": 0, "limit": 2000, "strict": True, **wanted})

def refusal(which, params):
    try:
        call(which, params)
    except Refused as error:
        return str(error)
"""
MEGABYTE = ["x" * 100_000] * 10
LARGE = f"call(calls.SUBMIT, job(command=['echo', *['x' * 100_000] * {len(MEGABYTE)}]))"


def ask(driver, program):
    """Runs a client of the user's own making, and returns the JSON that it prints."""
    return json.loads(driver.execute(sys.executable, "-c", PRELUDE + program).stdout or "null")


def bytes_read(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(counters.readline().split()[1])


def on_terminal(driver, *words):
    ours, theirs = pty.openpty()
    with driver.start(*words, stdout=theirs, env={"COLUMNS": "200", "NO_COLOR": "1", "TERM": "dumb"}):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            shown = b""
            try:
                while piece := terminal.read(4096):
                    shown += piece
            except OSError:  # The command has closed it.
                pass
    return shown.decode()


def test_large_commands_cost_others_nothing_and_come_in_short_pages(system, ann, bob):
    system.root("drain", "local")
    ask(ann, f"for _ in range(20): {LARGE}")
    small = bob.submit("--", "true")
    system.stop()
    system.start()
    pid = system.root.daemon_pid()
    system.root("ls", small)
    # The daemon now keeps none of the commands in memory.
    ask(ann, f"for _ in range(40): {LARGE}")

    before = bytes_read(pid)
    assert len(bob.json("ls", "--all")) == len(bob.json("ls")) == 61
    assert bob.show(1)["command"] == []
    assert bytes_read(pid) - before < 4 << 20

    sizes = ask(system.root, "print(json.dumps([len(page()['jobs']), page()['next']]))")
    assert sizes == [5, 5]
    listed = system.root.json("ls", "--all")
    assert [job["id"] for job in listed] == list(range(1, 62))
    assert listed[-1]["command"] == ["echo", *MEGABYTE]
    recent = system.root("ls").stdout
    assert f"\n{small} " in recent and "and 55 waiting" in recent


@pytest.mark.parametrize(
    ("setting", "first", "second", "cause"),
    [
        (
            "stored_jobs = 5",
            "job(params={'n': '1..4'}, command=['echo', '{n}'])",
            "job(lines=['a', 'b'], command=[])",
            "5 jobs",
        ),
        ("stored_submissions = 1", "job()", "job()", "submissions for you"),
        (
            "stored_size = '1M'",
            *["job(lines=['echo ' + 'x' * 100_000] * 6, command=[])"] * 2,
            "of commands, names",
        ),
        ("stored_size = '12M'", *[LARGE.removeprefix("call(calls.SUBMIT, ")[:-1]] * 2, "larger than"),
    ],
    ids=["jobs", "submissions", "bytes", "large commands"],
)
def test_what_a_user_may_store_is_bounded_and_a_purge_makes_room(
    system, ann, bob, setting, first, second, cause
):
    system.root.configure(f"[limits]\n{setting}")
    system.root("drain", "local")
    ask(ann, f"call(calls.SUBMIT, {first})")
    said = ask(ann, f"print(json.dumps(refusal(calls.SUBMIT, {second})))")
    assert cause in said and "gpuce purge" in said
    ask(bob, f"call(calls.SUBMIT, {second})")
    ann("cancel", "--all")
    ann("purge", "--all")
    ask(ann, f"call(calls.SUBMIT, {second})")


def test_a_site_with_no_settings_refuses_gigabytes_made_from_a_short_request(system, ann):
    sweep = "--param", "n=1..1000000", "--name", "{n}" + "x" * 10_000
    assert "stores up to 2" in ann.refusal("submit", *sweep, "--", "true")
    assert ann.json("ls", "--all") == []


def test_each_part_of_a_request_is_refused_past_its_limit(system, ann):
    cases = {
        "job(command=['a'] * 250_001)": "250,000 arguments",
        "job(command=['a' * 200_000])": "128 KiB",
        "job(command=['echo', '{a}' * 5000], params={'a': ['x' * 100_000]})": "with its parameters",
        "job(command=['echo', '{a}' * 10_001], params={'a': 'x'})": "10,000 places",
        "job(command=[], lines=['echo ' + '{a}' * 5000], params={'a': ['x' * 100_000]})": "with its parameters",
        "job(params={f'p{n}': 'x' for n in range(1001)})": "1,000 parameters",
        "job(command=['echo', '{a}', '{b}'], params={'a': ['x' * 100_000], 'b': ['x' * 100_000]})": "its parameters",
        "job(options={'name': 'x' * 20_000})": "--name",
        "job(options={'name': 'x' * 1000, 'stdout': '{name}' * 1000})": "--stdout",
        "job(options={'native': ['x' * 4000] * 20})": "--native",
        "job(options={'env_file': ['-']})": "cannot read -",
        "job(options={'env_file': [os.path.abspath('big.env')] * 1000})": "files of variables",
        "job(warnings=['w' * 1000] * 100)": "apart from its job",
        "job(context={'environ': {}, 'umask': 1 << 70})": "umask",
        "job(context={'environ': {}, 'limits': {'NONE': [1]}})": "limits",
        "job(context={})": "variables",
        "job(options={'env': [[]] * 130_000})": "500,000 values",
        "job(options={'env': json.loads('[' * 50 + ']' * 50)}, command=['x' * 70_000])": "nests deeper",
    }
    ann.write("big.env", "# " + "x" * 3_000_000)
    listed = ", ".join(f"refusal(calls.SUBMIT, {case})" for case in cases)
    for (case, cause), said in zip(cases.items(), ask(ann, f"print(json.dumps([{listed}]))"), strict=True):
        assert said and cause in said, case
    others = "refusal(calls.SHOW, {'job': '1' * 100_000}), refusal(calls.WAIT, {'ids': ['1' * 70_000]})"
    show, wait = ask(ann, f"print(json.dumps([{others}]))")
    assert "past the limit" in show and "longer than an id" in wait
    assert "Traceback" not in (system.folder / "system.log").read_text()


@pytest.mark.slow
def test_an_endless_request_is_refused_and_the_connection_goes_on(system, ann):
    program = (
        "said = refusal(calls.SUBMIT, job(command=[], lines=['x' * 100_000] * 1400)); first = daemon._channel\n"
        "call(calls.STATUS, {}); print(json.dumps([said, daemon._channel is first]))"
    )
    said, same = ask(ann, program)
    assert "past the limit of 128" in said and same


def test_a_dry_run_of_large_jobs_shows_only_the_first(ann):
    program = (
        "shown = call(calls.PREVIEW, job(command=['echo', '{n}', *['x' * 100_000] * 10], params={'n': '1..300'}))\n"
        "print(json.dumps([len(shown['jobs']), shown['warnings']]))"
    )
    count, warnings = ask(ann, program)
    assert 1 < count < 40 and f"only the first {count} of its 300 jobs are shown" in warnings


def test_copied_inputs_are_bounded(system, ann):
    system.root.configure('[limits]\ninput_size = "1M"')
    os.truncate(ann.write("sparse", ""), 2 << 20)
    assert "past the site's limit" in ann.refusal("submit", "--input", "sparse", "--", "true")
    os.truncate(ann.folder / "sparse", 1 << 19)
    ann.output(ann.submit("--input", "sparse", "--", "test", "-s", "sparse"))


def test_a_job_keeps_only_its_latest_events(system, ann):
    system.root("drain", "local")
    job = ann.submit("--", "true")
    ask(ann, f"for verb in ['hold', 'release'] * 510: daemon.control(verb, calls.job_filter(['{job}']))")
    events = [event["event"] for event in ann.show(job)["events"]]
    assert (len(events), events[0], events[-1]) == (1001, "submitted", "waiting")


def test_a_user_whose_threads_all_hang_holds_up_nobody_else(system, ann, bob):
    running = ann.submit("--", "sleep", "900")
    ann.reach(running, "running")
    # Opening a file waits for as long as its owner has a lease on it.
    program = (
        PRELUDE
        + """
import fcntl, signal, threading
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(leased := os.open("input", os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
for _ in range(40):
    request = job(sandbox={"inputs": [["input", os.path.abspath("input")]]})
    threading.Thread(target=SocketConnection().call, args=(calls.PREVIEW, request), daemon=True).start()
sys.stdin.read()
"""
    )
    os.chown(ann.write("input", ""), 1, 1)

    def hung():
        with open("/proc/locks") as locks:
            return sum("BREAKER" in line and f" {pid} " in line for line in locks)

    pid = system.root.daemon_pid()
    with ann.spawn(sys.executable, "-c", program, stderr=subprocess.DEVNULL):
        eventually(lambda: hung() == 32, "all of her threads to hang")
        assert system.root.json("show", running)["command"] == ["sleep", "900"]
        assert bob.json("why", running)["state"] == "running"
        assert [job["id"] for job in system.root.json("ls", "--all")] == [running]
        assert bob("run", "--", "echo", "his").stdout == "his\n"
        # A reading of that file can miss a lock, or have it twice, while other programs take theirs.
        eventually(lambda: hung() == 32, "them to be seen hanging still")


def test_anothers_text_does_not_drive_an_administrators_terminal(system, ann):
    trick = "\x1b]0;title\x07\x1b[2J\x9b"
    program = (
        f"call(calls.SUBMIT, job(command=['sh', '-c', 'exit 1', '{{a}}'], params={{'a': [{trick!r}]}}, "
        f"warnings=[{trick!r}], options={{'gpus': 0, 'name': {trick!r}, 'stdout': {trick!r}}}))"
    )
    ask(ann, program)
    ann.finish(1)
    for words in ["ls"], ["ls", "--all", "--json"], ["show", "1"], ["why", "1"]:
        shown = on_terminal(system.root, *words)
        assert ("title" in shown or words[0] == "why") and not {"\x1b", "\x07", "\x9b"} & set(shown), words


def test_anothers_log_is_opened_as_its_owner_and_does_not_drive_a_terminal(system, ann):
    job = ann.submit("--stdout", "log", "--", "printf", "\\033[2Jcleared")
    ann.finish(job)
    assert on_terminal(system.root, "logs", job) == "?[2Jcleared"
    assert system.root("logs", job).stdout == "\x1b[2Jcleared"
    (log := ann.folder / "log").unlink()
    log.symlink_to(system.root.write("secret", "roots", 0o600))
    assert "roots" not in system.root("logs", job, status=None).stdout
    log.unlink()
    os.mkfifo(log, 0o666)
    assert system.root("logs", job, status=None).stdout == ""


def test_ls_names_the_users_on_a_terminal_and_lists_one_users_jobs(system, ann, bob):
    system.root("drain", "local")
    hers, his = ann.submit("--name", "n", "--", "true"), bob.submit("--name", "n", "--", "true")
    header, first, second = (line.split() for line in on_terminal(bob, "ls").splitlines() if line[0] != " ")
    assert (header[:3], first[:2], second[:3]) == (
        ["ID", "USER", "NAME"],
        [str(hers), "daemon"],
        [str(his), "bin", "n"],
    )
    assert bob("ls").stdout.splitlines()[0].split() == ["ID", "NAME", "STATE", "ON", "GPUS", "TIME", "NOTE"]

    assert [(job["id"], job["command"]) for job in bob.json("ls", "--user", "daemon")] == [(hers, [])]
    assert [job["id"] for job in system.root.json("ls", "--user", "2", "--name", "n")] == [his]
    assert bob.json("ls", "--user", "daemon", "--name", "n") == []
    assert "there is no user 'nobody-here'" in bob.refusal("ls", "--user", "nobody-here")
    assert ask(bob, "print([job.id for job in gpuce.Client().jobs(user='daemon')])") == [hers]


def test_only_a_users_oldest_kinds_of_request_are_looked_at_and_all_of_them_run(system, ann):
    system.root("drain", "local")
    # The model's name is matched in any case, so these are 128 kinds that all fit the same cards.
    spellings = "map(''.join, itertools.product(*zip('nvidia', 'NVIDIA'), [' '], 'aA', ['100']))"
    ask(
        ann,
        f"import itertools\nfor one in {spellings}: call(calls.SUBMIT, job(options={{'gpu_model': one}}))",
    )
    urgent = ann.submit("--priority", "9", "--", "true")
    system.root("undrain", "local")
    ann("wait", "--all")
    order = [job["id"] for job in sorted(ann.json("ls", "--all"), key=lambda job: job["started_at"])]
    assert len(order) == 129 and 20 < order.index(urgent) < 60


def test_only_an_administrator_acts_on_all_of_another_users_jobs(system):
    root, ann, bob = system.root, system.user("daemon"), system.user("bin")
    root("drain", "local")
    hers, his = ann.submit("--", "true"), bob.submit("--", "true")
    assert "--user" in root("cancel", "--all").stderr
    assert "only an administrator" in bob.refusal("cancel", "--user", "daemon")
    assert root.json("cancel", "--user", "daemon")["changed"] == [str(hers)]
    assert bob.json("cancel", "--user", "bin")["changed"] == [str(his)]
    assert root.json("purge", "--user", "bin", "--older-than", "0s")["changed"] == [str(his)]
