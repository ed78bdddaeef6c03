import asyncio
import functools
import os
import signal
import threading

import pytest

from gpuce.cli.top import app, sources
from gpuce.system import tree
from gpuce.testing.driver import eventually
from tests.support import system
from tests.support.jobs import services
from tests.support.keyboard import at_keyboard
from tests.support.schedulers import pbs
from tests.support.service import serving
from tests.support.watching import watching


def piloted(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        before = set(threading.enumerate())
        try:
            asyncio.run(test(*args, **kwargs))
        finally:
            # A call that is under way would start a daemon again after the test has stopped it.
            eventually(lambda: set(threading.enumerate()) <= before, "top's threads to end")

    return run


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    for name in "_QUEUE_SECONDS", "_LONG_POLL_SECONDS", "_CARD_SECONDS":
        monkeypatch.setattr(sources, name, 0.3)
    monkeypatch.setattr(app, "_NOTICE_SECONDS", 600)


@piloted
async def test_cards_jobs_and_a_live_log_at_80_by_24_and_other_sizes(gpuce, standin):
    standin.occupy(7, mem=8192)
    standin.set(7, util=83, temp=91)
    script = "echo first; until [ -e go ]; do sleep 0.1; done; echo second >&2; sleep 600"
    gpuce.reach(gpuce.submit("--name", "learn", "--", "sh", "-c", script), "running")
    async with watching(gpuce.environ) as top:
        await top.sees("cards", "1 allocated, 6 free, 1 busy", "job 1 (learn)", "83%", "8G/", "91C")
        await top.sees("queue", "1 running", "learn")
        await top.sees("log", "job 1 (learn)", "first")
        gpuce.write("go", "")
        await top.sees("log", "first", "second")
        for size in (12, 4), (200, 60), (50, 16):
            await top.pilot.resize_terminal(*size)
        await top.sees("log", "second")
        await top.until(lambda: "learn" in top.marked and len(top.marked) <= 50)


@piloted
async def test_keys_hold_release_cancel_and_retry(gpuce):
    gpuce("drain", "local")
    job = gpuce.submit("--name", "[b]old[/]", "--", "true")
    async with watching(gpuce.environ) as top:
        await top.sees("log", "job 1 ([b]old[/])", "it has not started", "drained")
        # A key goes by the marked line, which may be older than the counts in the title.
        await top.press("h")
        await top.until(lambda: "held" in top.marked)
        await top.is_told("held job 1 ([b]old[/])")
        await top.press("u")
        await top.until(lambda: "waiting" in top.marked)
        await top.press("c", "enter", "n", "h")
        await top.until(lambda: "held" in top.marked)
        await top.press("c", "y")
        await top.until(lambda: "cancelled" in top.marked)
        await top.press("r")
        await top.until(lambda: "waiting" in top.marked)
    events = [event["event"] for event in gpuce.show(job)["events"]]
    assert sum("cancel" in event for event in events) == 1, events


@piloted
async def test_a_key_acts_on_the_marked_job_however_the_rows_move(gpuce):
    gpuce("drain", "local")
    for name in "one", "two", "three":
        gpuce.submit("--name", name, "--", "true")
    async with watching(gpuce.environ) as top:
        await top.choose("2")
        await top.press("c")
        gpuce("cancel", 1)
        await top.until(lambda: top.app.state.lines[0].key == "2")
        assert "two" in top.marked
        await top.press("y")
        await top.until(lambda: "cancelled" in top.marked)
        assert "two" in top.marked

        gpuce("purge", 2)
        await top.sees("log", "no job is chosen")
        await top.press("r", "h", "c", "y")
        assert top.marked == ""
        await top.press("up")
        await top.until(lambda: "three" in top.marked)
    assert [gpuce.show(job)["state"] for job in (1, 3)] == ["cancelled", "waiting"]


@piloted
async def test_a_sweep_is_one_row_that_opens(gpuce):
    gpuce("drain", "local")
    gpuce.sweep("--name", "tune", "--param", "n=1..500", "--", "true", "{n}")
    gpuce("cancel", "100-199")
    async with watching(gpuce.environ, size=(100, 50)) as top:
        await top.sees("queue", "+ sweep:1", "100/500")
        await top.sees("log", "400 waiting, 100 cancelled", "500 jobs over n")
        await top.press("enter")
        await top.sees("queue", "n=5", "395 more waiting", "n=100", "95 more cancelled")
        await top.choose("more waiting of sweep:1")
        await top.press("enter")
        await top.until(lambda: "55" in [line.key for line in top.app.state.lines])
        assert "n=5;" in top.marked

        await top.press("end")
        await top.until(lambda: "95 more cancelled" in top.marked)
        await top.press("home")
        await top.until(lambda: "sweep:1" in top.marked)
        await top.press("pagedown", "pageup", "down", "j", "k")
        await top.until(lambda: "n=1;" in top.marked)
        await top.pilot.click("#queue", offset=(20, 5))
        await top.until(lambda: "n=3;" in top.marked)

        # It stays in sight, though it is not among the first of those that are cancelled.
        gpuce("cancel", "1-20")
        await top.choose("55")
        await top.press("c", "y")
        await top.until(lambda: "cancelled" in top.marked and "n=55" in top.marked)

        await top.press("left")
        await top.until(lambda: len(top.app.state.lines) == 1)
        await top.press("r", "y")
        await top.is_told("requeued 121 jobs of sweep:1 (tune)")


@piloted
async def test_the_latest_failure_is_listed_behind_many_waiting_jobs(gpuce, monkeypatch):
    monkeypatch.setattr(sources, "_ROWS", 2)
    gpuce.finish(gpuce.submit("--", "false"))
    gpuce("drain", "local")
    for _ in range(3):
        gpuce.submit("--", "true")
    async with watching(gpuce.environ, size=(80, 40)) as top:
        await top.choose("more")
        assert [line.key for line in top.app.state.lines] == ["2", "3", "more", "1"]
        await top.press("enter")
        await top.until(lambda: [line.key for line in top.app.state.lines] == ["2", "3", "4", "1"])


@piloted
async def test_whatever_a_job_writes_stays_text(gpuce):
    written = (
        b"\x1b[2J\x1b]0;title\x07\x1b[31mred\x1b[0m\n[bold]x[/nothing] [@click=app.quit]y\n\xff\xfe ok\n"
    )
    gpuce.write("written", written + b"10%\r50%\r90%")
    gpuce.finish(gpuce.submit("--name", "a\x1b[2Jb", "--", "cat", "written"))
    async with watching(gpuce.environ) as top:
        await top.sees("log", " red", "[bold]x[/nothing] [@click=app.quit]y", " ok", "90%", r"a\x1b[2Jb")
        shown = top.text("log") + top.text("queue")
        assert shown.replace("\n", "").isprintable() and "50%" not in shown and "title" not in shown


@piloted
async def test_a_huge_log_is_only_tailed_and_stays_put_when_scrolled_back(gpuce):
    gpuce.reach(gpuce.submit("--stdout", "log", "--", "sleep", "600"), "running")
    eventually((log := gpuce.folder / "log").exists)

    def append(text):
        with log.open("a") as file:
            file.write(text)

    os.truncate(log, 1 << 40)
    append("".join(f"\nline {number}." for number in range(20000)) + "\n")
    async with watching(gpuce.environ) as top:
        await top.sees("log", "line 19999.")
        await top.press("l")
        await top.sees("log", "line 19980.", "line 19999.")
        # New lines come just after the key.
        top.app.log_pane.action_page_up()
        top.app._draw_log()
        await top.sees("log", "scrolled back")
        before = top.text("log")
        append("more\n" * 100_000 + "the end\n")
        await top.until(lambda: top.app._log_feed.latest[-1].text == "the end")
        await top.pilot.pause()
        assert top.text("log") == before
        await top.press("end")
        await top.sees("log", "the end")


@piloted
async def test_the_log_is_the_latest_attempts(gpuce):
    script = "[ -e tried ] && echo fine || { touch tried; echo broken >&2; exit 3; }"
    gpuce.finish(gpuce.submit("--", "sh", "-c", script))
    async with watching(gpuce.environ) as top:
        await top.sees("log", "broken", "failed: exited with status 3")
        # The log is first read before the next attempt has got as far as opening it.
        shepherds = [shepherd.pid for shepherd in services(gpuce, "shepherd")]
        tree.send(shepherds, signal.SIGSTOP)
        try:
            await top.press("r")
            await top.until(lambda: top.app.chosen.row["job"]["attempts"] == 2)
            await top.until(lambda: top.app._log_feed.latest is not None)
        finally:
            tree.send(shepherds, signal.SIGCONT)
        await top.sees("log", "fine")
        assert "broken" not in top.text("log")


@piloted
async def test_a_silent_daemon_is_reported_until_it_answers_again(gpuce):
    gpuce.submit("--name", "kept", "--", "sleep", "600")
    async with watching(gpuce.environ) as top:
        await top.sees("queue", "kept")
        os.kill(pid := gpuce.daemon_pid(), signal.SIGSTOP)
        try:
            await top.is_told("from the daemon, so this is out of date")
            assert "kept" in top.marked
        finally:
            os.kill(pid, signal.SIGKILL)
        gpuce.submit("--name", "afterwards", "--", "true")
        await top.sees("queue", "afterwards")
        await top.until(lambda: not top.app.notice)


@piloted
async def test_a_card_that_hangs_does_not_hold_up_the_queue(gpuce, standin, monkeypatch):
    gpuce.configure('[devices]\ntimeout = "3s"\n')
    gpuce.reach(gpuce.submit("--name", "kept", "--", "sleep", "600"), "running")
    standin.hang(5)
    hung, read = threading.Event(), sources.CardSource.read
    # The daemon gives such a card up in the end. This keeps the answer back until the test has looked.
    monkeypatch.setattr(sources.CardSource, "read", lambda *given: hung.wait(90) and read(*given))
    async with watching(gpuce.environ) as top:
        await top.sees("queue", "kept")
        await top.sees("cards", "no answer since")
        hung.set()
        await top.until(lambda: "unhealthy" in top.text("cards").splitlines()[0])
        standin.set(5, fail=None)


@piloted
async def test_with_no_gpu_and_no_job(gpuce, standin):
    standin.resize(0)
    async with watching(gpuce.environ) as top:
        await top.sees("cards", "no GPU")
        await top.sees("queue", "no jobs")
        await top.press("down", "enter", "c", "y", "left", "m")
        gpuce.submit("--gpus", 0, "--", "echo", "hello")
        await top.sees("log", "hello")


@piloted
async def test_through_a_service_with_a_token_that_only_reads(gpuce):
    gpuce.submit("--", "sh", "-c", "echo hello; sleep 600")
    token = gpuce("token", "create", "--scope", "read").stdout.strip()
    with serving(gpuce) as url:
        async with watching({"GPUCE_SERVER": url, "BEARER_TOKEN": token}, target="local") as top:
            await top.sees("cards", "7 free")
            await top.sees("log", "hello")
            await top.press("c", "y")
            await top.is_told("the token lacks the scope compute.cancel")


@piloted
async def test_one_batch_targets_cards_and_jobs(make_driver, standin, folder):
    cluster = pbs.Torque(folder / "cluster")
    standin.resize(2)
    gpuce = make_driver(standin.environ | cluster.install())
    gpuce.configure('[targets.torque]\npoll_interval = "0.4s"\n')
    gpuce.submit("--gpus", 0, "--name", "nearby", "--", "true")
    job = gpuce.submit("--on", "torque", "--name", "afar", "--", "sh", "-c", "echo hello; sleep 600")
    gpuce.reach(job, "running")
    async with watching(gpuce.environ, target="torque") as top:
        await top.sees("cards", "Cards on torque", "node01", "1 free")
        await top.sees("log", "afar", "hello")
        assert "nearby" not in top.text("queue")
        await top.press("c", "y")
        await top.sees("queue", "cancelled")
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


def test_on_a_shared_queue_anothers_job_is_listed_and_stays_private(folder, standin):
    with system.running(folder, environ=standin.environ) as site:
        owner, other = site.user("daemon"), site.user("bin")
        owner.reach(owner.submit("--name", "secret", "--", "sh", "-c", "echo secret; sleep 600"), "running")
        other.finish(other.submit("--", "echo", "my own words"))
        with at_keyboard(other, *other.program, "top") as keyboard:
            keyboard.expect("only its owner can see its log")
            keyboard.expect("job 1 of daemon")
            keyboard.type("c")
            keyboard.expect("submitted by daemon")
            keyboard.type("y")
            keyboard.expect("job 1 is another user's")
            keyboard.type("m")
            keyboard.expect("my own words")
            assert "secret" not in keyboard.shown()


def test_on_a_real_terminal(gpuce):
    job = gpuce.submit("--", "sh", "-c", r"printf 'hello \033]0;title\007there\n'; sleep 600")
    with at_keyboard(gpuce, *gpuce.program, "top") as keyboard:
        keyboard.expect("hello there")
        keyboard.resize(150, 40)
        keyboard.expect("─" * 100)
        keyboard.type("c")
        keyboard.expect("Cancel job 1")
        keyboard.type("y")
        gpuce.reach(job, "cancelled")
        # It ends though its calls hang.
        os.kill(pid := gpuce.daemon_pid(), signal.SIGSTOP)
        try:
            keyboard.type("q")
            assert keyboard.status() == 0
        finally:
            os.kill(pid, signal.SIGCONT)
        assert b"title" not in keyboard.written and b"\x1b[?1049l" in keyboard.written


def test_the_terminal_is_put_back_when_it_is_killed(gpuce):
    with at_keyboard(gpuce, *gpuce.program, "top") as keyboard:
        keyboard.expect("8 free")
        keyboard.process.terminate()
        assert keyboard.status() == 143 and b"\x1b[?1049l" in keyboard.written


def test_a_pipe_and_an_unknown_target_are_refused(gpuce):
    assert "`gpuce ls`" in gpuce.refusal("top")
    with at_keyboard(gpuce, *gpuce.program, "top", "--on", "slurn") as keyboard:
        assert keyboard.status() == 2
        keyboard.expect("did you mean slurm?")
