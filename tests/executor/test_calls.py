"""What reaches a call's job, what comes back, and what is said when either cannot."""

import atexit
import errno
import os
import pickle
import signal
import stat
import sys
import threading

import pytest

from gpuce import JobFailed, Refused
from gpuce.client.executor import pickling
from tests.support import lab
from tests.support.caller_script import files_with_the_secret, make_calls


def test_a_scripts_calls_run_here_under_its_python_and_their_files_are_private_and_purged(gpuce):
    assert make_calls(gpuce) == [str(gpuce.folder), sys.executable]
    assert [stat.S_IMODE(path.stat().st_mode) for path in files_with_the_secret(gpuce.home)] == [0o600] * 2
    gpuce("purge", "--all")
    assert not files_with_the_secret(gpuce.home)


def test_a_clean_environment_keeps_the_python_and_a_sandbox_keeps_the_modules(gpuce):
    gpuce.configure("[defaults]\nclean_env = true")
    folder, python = make_calls(gpuce, output="*")
    assert folder.endswith("/work") and python == sys.executable


def test_a_snapshot_has_the_modules_as_they_were(gpuce, client):
    blocker = client.submit(["sleep", 900])
    (gpuce.folder / "project/scripts").mkdir(parents=True)
    module = gpuce.write("project/scripts/settings.py", "RATE = 1")
    call = (
        f"gpuce.Executor(snapshot=True, after_any={blocker.id}).submit(lambda: __import__('settings').RATE)"
    )
    gpuce.write("project/scripts/main.py", f"import gpuce; print({call}.job)")
    job = gpuce.execute("env", "-C", "project", sys.executable, "scripts/main.py").stdout
    module.write_text("RATE = 22")
    client.cancel(blocker)
    fetch = f"import gpuce; print(gpuce.Executor().future({job}).result())"
    assert gpuce.execute(sys.executable, "-c", fetch).stdout == "1\n"


def test_cells_with_no_file_work_and_a_later_run_gets_its_own_classes(gpuce):
    cells = """
import dataclasses, gpuce
RATE = 2
@dataclasses.dataclass
class Score:
    value: int
    def rate(self): return RATE
"""
    first = "f = gpuce.Executor().submit(lambda: Score(RATE)); f.result(); RATE = 3; print(f.result().rate())"
    assert gpuce.execute(sys.executable, "-", input=cells + first).stdout == "3\n"
    later = "print(gpuce.Executor().future(1).result() == Score(2))"
    assert gpuce.execute(sys.executable, "-", input=cells + later).stdout == "True\n"
    stranger = "import gpuce; print(gpuce.Executor().future(1).result())"
    assert gpuce.execute(sys.executable, "-c", stranger).stdout == "Score(value=2)\n"


def test_an_exception_keeps_its_class_even_if_pickle_would_spoil_it(pool, client):
    class Odd(Exception):
        def __init__(self, step, loss):
            super().__init__(f"step {step}: {loss}")
            self.step, self.lock = step, threading.Lock()

    class Full(OSError):
        def __init__(self, disk):
            super().__init__(errno.ENOSPC, f"{disk} is full")

    def fail(make):
        raise make()

    makers = (
        lambda: Odd(3, "nan"),
        lambda: Full("scratch"),
        lambda: ExceptionGroup("two", [Odd(1, 2)]),
        SystemExit,
    )
    futures = pool.sweep(fail, makers)
    odd, full, group, leaving = (future.exception() for future in futures)
    assert (type(odd), str(odd), odd.step) == (Odd, "step 3: nan", 3)
    assert (type(full), full.errno, full.strerror) == (Full, errno.ENOSPC, "scratch is full")
    assert type(group.exceptions[0]) is Odd and type(leaving) is SystemExit
    assert "in job 1" in str(odd.__cause__) and "raise make()" in str(odd.__cause__)
    assert client.job(1).state == "failed" and "step 3: nan" in client.logs(1).stderr


def test_a_crash_is_an_error_that_names_it_and_nothing_runs_again(make_pool, client):
    def crash(how):
        print("last words", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGKILL) if how is None else os._exit(how)

    futures = [*make_pool().sweep(crash, [3, 0, None]), make_pool(time="1s").submit(signal.pause)]
    errors = [future.exception() for future in futures]
    assert [(type(error), error.job) for error in errors] == [(JobFailed, job) for job in (1, 2, 3, 4)]
    for error, words in zip(errors, ["status 3", "before its call", "SIGKILL", "time limit"], strict=True):
        assert words in str(error)
    assert "last words" in str(errors[0]) and pickle.loads(pickle.dumps(errors[0])).job == 1
    assert [job.attempts for job in client.jobs()] == [1] * 4


def test_retries_that_are_asked_for_give_the_last_attempts_outcome(make_pool):
    assert make_pool(retries=1).submit(lambda: 1 // (int(os.environ["GPUCE_ATTEMPT"]) - 1)).result() == 1


def test_a_key_spares_a_later_run_only_the_very_same_call(gpuce):
    gpuce.write(
        "main.py",
        "import gpuce\nf = gpuce.Executor(key='k').submit(lambda x: x * 2, input())\nprint(f.job, f.result())",
    )
    runs = [gpuce.execute(sys.executable, "main.py", input=word).stdout for word in "aab"]
    assert runs == ["1 aa\n", "1 aa\n", "2 bb\n"]


def test_what_cannot_be_pickled_is_named(pool, client):
    lock = threading.Lock()
    for submit, culprit in (
        (lambda: pool.submit(print, 1, lock), "argument 2"),
        (lambda: pool.submit(print, file=lock), "the argument file"),
        (lambda: pool.map(print, [1, lock]), "argument 1"),
        (lambda: pool.submit(lambda: lock), "the function, or something that it refers to,"),
    ):
        with pytest.raises(Refused, match=f"{culprit} cannot be pickled: .*_thread.lock"):
            submit()
    with pytest.raises(Refused, match="3 is not a function"):
        pool.submit(3)
    assert client.jobs() == []
    with pytest.raises(pickle.PicklingError, match=r"result cannot be pickled: .*_thread\.lock"):
        pool.submit(lambda: threading.Lock()).result()


def test_a_module_that_either_side_lacks_is_named(pool, gpuce, monkeypatch):
    (gpuce.folder / "elsewhere").mkdir()
    gpuce.write("elsewhere/only_there.py", "class Thing(Exception): pass")
    monkeypatch.setitem(sys.modules, "only_here", module := type(sys)("only_here"))

    def thing():
        sys.path.append("elsewhere")
        return __import__("only_there").Thing("odd")

    def fail():
        raise thing()

    unloaded, returned, raised = pool.submit(repr, module), pool.submit(thing), pool.submit(fail)
    with pytest.raises(ModuleNotFoundError, match="only_here") as caught:
        unloaded.result()
    assert sys.executable in caught.value.__notes__[0]
    with pytest.raises(JobFailed, match=r"returned a value, which cannot be loaded here: .*only_there"):
        returned.result()
    with pytest.raises(JobFailed, match=r"raised only_there\.Thing: odd, which cannot be loaded here"):
        raised.result()


def test_another_python_is_passed_over_or_else_named(make_pool, gpuce):
    old, version = lab.oldest_python(), "{}.{}".format(*sys.version_info)
    with pytest.raises(
        JobFailed, match=f"needs Python {version}, as its caller has, but {old} .* is Python 3.9"
    ):
        make_pool(env={"GPUCE_PYTHON": str(old)}).submit(abs, 1).result()
    (gpuce.folder / "python3").symlink_to(old)
    (right := gpuce.folder / f"python{version}").symlink_to(os.path.realpath(sys.executable))
    on_a_node = {"GPUCE_PYTHON": "/not/on/this/node", "PATH": f"{gpuce.folder}:/bin"}
    assert make_pool(env=on_a_node).submit(lambda: sys.executable).result() == str(right)


def test_payloads_and_replies_have_a_limit(pool, client, gpuce, monkeypatch):
    with open("sparse", "wb") as file:
        file.truncate((2 << 30) + 1)
    with pytest.raises(Refused, match="payload is past the limit of 2 GiB"):
        client.submit(["true"], payload="sparse")
    monkeypatch.setattr(pickling, "MOST_BYTES", 1 << 20)
    with pytest.raises(Refused, match="with its arguments, is past the limit"):
        pool.submit(len, bytes(1 << 20))
    with pytest.raises(pickle.PicklingError, match="result is past the limit"):
        pool.submit(bytes, 1 << 20).result()
    monkeypatch.setattr("gpuce.connections.replies.MOST_BYTES", 100)
    with pytest.raises(JobFailed, match="its reply is past the limit"):
        pool.submit(bytes, 100).result()


def test_any_program_may_have_a_payload_and_reply_but_its_own_jobs_inherit_neither(client, gpuce):
    gpuce.write("names", "b\na\n")
    inner = f"{sys.executable} -m gpuce submit --wait -- sh -c 'echo $GPUCE_PAYLOAD$GPUCE_REPLY'"
    job = client.submit(["sh", "-c", f'sort "$GPUCE_PAYLOAD" >"$GPUCE_REPLY"; {inner}'], payload="names")
    silent = client.submit(["true"], payload="names", after=job)
    gpuce.write("names", "changed")
    client.wait(silent)
    assert (client.reply(job), client.reply(silent)) == (b"a\nb\n", b"")
    (nested,) = (one for one in client.jobs() if one.id not in (job.id, silent.id))
    assert client.logs(nested).stdout == "\n"
    with pytest.raises(Refused, match="has no payload"):
        client.reply(nested)
    for path, complaint in ("absent", "cannot read"), (".", "not a plain file"):
        with pytest.raises(Refused, match=complaint):
            client.submit(["true"], payload=path)


def test_a_calls_forked_child_does_not_reply_for_it(pool):
    def fork():
        reading, writing = os.pipe()
        if child := os.fork():
            os.close(reading)
            # It goes on once this process has replied.
            atexit.register(lambda: (os.close(writing), os.waitpid(child, 0)))
            return "parent"
        os.close(writing)
        os.read(reading, 1)
        sys.exit()

    assert pool.submit(fork).result() == "parent"


def test_a_class_that_a_later_caller_has_imported_under_the_same_name_is_not_taken_for_the_jobs(gpuce):
    first = "import gpuce\nclass Path: pass\ngpuce.Executor().submit(Path).result()"
    gpuce.execute(sys.executable, "-c", first)
    later = "import gpuce; from pathlib import Path; print(type(gpuce.Executor().future(1).result()))"
    assert gpuce.execute(sys.executable, "-c", later).stdout == "<class '__main__.Path'>\n"


def test_a_call_may_use_plain_pickle_on_what_its_script_defines(gpuce):
    script = """
import functools, multiprocessing, pickle, gpuce
class Net: pass
def logged(function):
    return functools.wraps(function)(lambda x: function(x))
@logged
def square(x): return x * x
def train():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map(square, [3]), pickle.dumps(Net())
squares, saved = gpuce.Executor().submit(train).result()
print(squares, type(pickle.loads(saved)) is Net)
"""
    assert gpuce.execute(sys.executable, "-", input=script).stdout == "[9] True\n"
