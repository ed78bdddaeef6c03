"""What `concurrent.futures` promises of an executor and its futures."""

import concurrent.futures
import itertools
import os
import sys
import threading
import time
import weakref
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, CancelledError, as_completed, wait

import pytest

from gpuce import Executor, JobFailed, JobFuture, Refused
from gpuce.client import watching
from gpuce.client.executor.following import FutureFollower
from gpuce.connections.local import SocketConnection
from gpuce.connections.replies import read_reply
from gpuce.testing.driver import eventually

PATIENCE = 90


def gated():
    """A function that returns once there is a file of the name that it is given."""

    def until(name):
        while not os.path.exists(name):
            time.sleep(0.02)
        return name

    return until


def test_each_call_is_an_ordinary_job_with_a_card_and_a_log(make_pool, client):
    def train(*args, **kwargs):
        print("training")
        return args, kwargs, os.environ["GPUCE_GPU_COUNT"]

    pool = make_pool(gpus=2, time="1h")
    future = pool.submit(train, 1, self=2, fn=3)
    assert isinstance(pool, concurrent.futures.Executor) and isinstance(future, concurrent.futures.Future)
    assert future.result() == ((1,), {"self": 2, "fn": 3}, "2")
    job = client.job(future.job)
    assert (job.name, job.state, len(job.gpus), job.request["time"]) == ("train", "succeeded", 2, 3600)
    assert client.logs(job) == ("training\n", "")


def test_map_is_one_sweep_with_a_job_for_each_chunk(pool, client):
    assert list(pool.map(pow, range(7), itertools.repeat(2), chunksize=3)) == [n * n for n in range(7)]
    assert list(pool.map(pow, [], [])) == []
    assert [job.sweep for job in client.jobs()] == [1, 1, 1]
    results = pool.map(divmod, [1, 1], [2, 0])
    assert next(results) == (0, 1)
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)


def test_map_keeps_no_result_that_it_has_yielded(pool):
    results = pool.map(lambda n: {n}, range(3), chunksize=2)
    pool.shutdown()
    first = weakref.ref(next(results))
    assert first() is None and list(results) == [{1}, {2}]


def test_map_with_a_buffer_takes_its_arguments_only_as_results_are_used(pool):
    numbers = itertools.count()
    results = pool.map(str, numbers, buffersize=2)
    assert next(numbers) == 2
    assert [next(results) for _ in range(3)] == ["0", "1", "3"]


def test_maps_timeout_counts_from_its_call_and_cancels_what_has_not_started(make_pool, client, gpuce):
    results = make_pool(gpus=8).map(gated(), [".", "never", "."], timeout=0)
    gpuce.reach(2, "running")
    with pytest.raises(TimeoutError):
        list(results)
    assert [job.state for job in client.jobs()] == ["succeeded", "running", "cancelled"]


def test_a_sweep_has_a_future_and_labels_for_each_call(pool, client):
    bad, good = pool.sweep(divmod, [1, 7], [0, 2], params=[{"by": 0}, {"by": 2}])
    assert isinstance(bad.exception(), ZeroDivisionError) and good.result() == (3, 1)
    assert client.job(good.job).params == {"by": "2"}
    (failures,) = client.why_all("sweep:1")["failures"]
    assert [(one["name"], one["values"]) for one in failures["params"]] == [("by", ["0"])]
    with pytest.raises(Refused, match="it is a function call"):
        client.job_file(good.job)
    with pytest.raises(Refused, match="each of the 2 calls"):
        pool.sweep(abs, [1, 2], params=[{}])


def test_only_a_call_that_has_not_started_can_be_cancelled(make_pool, client, gpuce):
    first, second = make_pool(gpus=8).sweep(gated(), ["go", "."])
    called = []
    second.add_done_callback(called.append)
    gpuce.reach(first.job, "running")
    assert not first.cancel() and first.running() and not second.running()
    assert second.cancel() and second.cancel() and second.cancelled() and called == [second]
    assert wait([first, second], timeout=0).done == {second}
    assert (client.job(second.job).state, client.job(second.job).attempts) == ("cancelled", 0)
    gpuce.write("go", "")
    assert first.result() == "go" and not first.cancel() and not first.running()


def test_a_job_that_is_cancelled_or_purged_from_outside_ends_its_future(make_pool, client):
    running, waiting = make_pool(gpus=8).sweep(gated(), ["never", "never"])
    eventually(running.running)
    client.cancel(waiting.job)
    client.cancel(running.job)
    assert wait([running, waiting]).not_done == set() and waiting.cancelled()
    with pytest.raises(CancelledError, match="job 1 was cancelled"):
        running.result()
    client.purge(waiting.job)
    with client._connect() as connection:
        sighting = watching.look(connection, {1, 2})
        assert ([job["id"] for job in sighting.ended], sighting.purged) == ([1], {2})
        assert watching.look(connection, {2}).purged == {2}


def test_wait_and_as_completed_go_by_the_order_of_ending(pool, gpuce):
    slow, quick, raising = pool.submit(gated(), "slow"), pool.submit(gated(), "quick"), pool.submit(int, "x")
    assert wait([slow, quick, raising], return_when=FIRST_EXCEPTION).done == {raising}
    with pytest.raises(TimeoutError):
        slow.result(timeout=0.01)
    in_order = as_completed([slow, quick])
    gpuce.write("quick", "")
    assert next(in_order) is quick and wait([slow, quick], return_when=FIRST_COMPLETED).done == {quick}
    gpuce.kill_daemon()
    gpuce.write("slow", "")
    assert next(in_order).result() == "slow"


def test_callbacks_may_fail_or_submit_more(pool, gpuce):
    first, more = pool.submit(gated(), "go"), []
    first.add_done_callback(lambda _: 1 / 0)
    first.add_done_callback(lambda done: more.append(pool.submit(str.upper, done.result())))
    first.add_done_callback(lambda _: sys.exit())
    gpuce.write("go", "")
    assert eventually(lambda: more)[0].result() == "GO"


def test_shutdown_cancels_what_waits_and_waits_for_the_rest_and_its_callbacks(make_pool, gpuce):
    pool, called = make_pool(gpus=8), []
    first, *others = pool.sweep(gated(), ["go", ".", "."])
    first.add_done_callback(lambda _: called.append(time.sleep(0.1)))
    gpuce.reach(first.job, "running")
    pool.shutdown(wait=False, cancel_futures=True)
    assert not first.done() and all(future.cancelled() for future in others)
    for late in lambda: pool.submit(abs, 1), lambda: pool.map(abs, [1]):
        with pytest.raises(RuntimeError, match="after shutdown"):
            late()
    gpuce.write("go", "")
    pool.shutdown()
    assert first.result(timeout=0) == "go" and called
    assert "gpuce.Executor" not in [thread.name for thread in threading.enumerate()]


def test_a_caller_exits_before_its_jobs_unless_callbacks_are_due(gpuce, pool):
    start = (
        "import gpuce, os; f = gpuce.Executor().submit(os.system, 'until [ -e go ]; do sleep 0.05; done');"
    )
    job = int(gpuce.execute(sys.executable, "-c", start + "print(f.job)").stdout)
    with gpuce.spawn(sys.executable, "-uc", start + "f.add_done_callback(print); print('added')") as caller:
        assert caller.stdout.readline() == "added\n"
        again = pool.future(job)
        gpuce.write("go", "")
        assert "finished returned int" in caller.stdout.read()
    assert again.result() == pool.future(job).result() == 0


def test_only_a_calls_job_has_a_future(pool, client):
    with pytest.raises(Refused, match="not a call"):
        pool.future(client.submit(["true"]))
    with pytest.raises(Refused, match="no job 99"):
        pool.future(99)


def test_one_thread_follows_ten_thousand_futures_with_no_call_for_each(make_pool, client, monkeypatch):
    blocker = client.submit(["sleep", 900], gpus=8)
    made, call = [], SocketConnection.call

    def counted(self, row, params):
        made.append(row.name)
        return call(self, row, params)

    monkeypatch.setattr(SocketConnection, "call", counted)
    threads, pool = set(threading.enumerate()), make_pool(after=blocker)
    futures = pool.sweep(abs, range(10_000))
    client.cancel(futures[5000].job)
    assert wait(futures, return_when=FIRST_COMPLETED).done == {futures[5000]}
    assert len(set(threading.enumerate()) - threads) == 1
    pool.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures) and len(made) < 1000


def test_scattered_jobs_are_asked_about_in_a_few_ranges():
    ids = {*range(1, 3000, 3), 10**9}
    words = watching._covering(ids)
    assert len(words) == 100 and ids <= watching.ids_in(words) <= {*range(3000), 10**9}


def test_wait_any_returns_those_that_have_ended(client):
    slow, failing = client.submit(["sleep", 900]), client.submit(["sh", "-c", "echo why >&2; exit 1"])
    (ended,) = client.wait_any([slow, failing])
    assert ended.id == failing.id and "why" in ended.log_tail
    assert client.wait_any(slow, timeout=0.05) == client.wait_any([]) == []
    client.purge(failing)
    with pytest.raises(Refused, match="no job 2"):
        client.wait_any([slow, failing])


def test_futures_fail_once_their_jobs_can_no_longer_be_asked_about(pool, monkeypatch):
    def refuse(*_):
        raise Refused("the token has expired")

    monkeypatch.setattr("gpuce.client.executor.following.next_change", refuse)
    with pytest.raises(JobFailed, match="job 1 goes on, but cannot be followed: the token has expired"):
        pool.submit(abs, 1).result()


def test_wrong_options_are_refused_before_any_call():
    for options, complaint in (
        ({"gpu": 1}, "did you mean gpus"),
        ({"time": "soon"}, "time"),
        ({"max_workers": 2}, "max_running limits"),
    ):
        with pytest.raises(Refused, match=complaint):
            Executor(**options)


def test_no_exception_in_a_callback_stops_other_callbacks_or_futures(pool, gpuce):
    def interrupted():
        until("go")
        raise KeyboardInterrupt

    until, called = gated(), []
    first, second = pool.submit(interrupted), pool.submit(until, "later")
    first.add_done_callback(lambda done: done.result())
    first.add_done_callback(called.append)
    gpuce.write("go", "")
    assert type(first.exception()) is KeyboardInterrupt
    gpuce.write("later", "")
    assert second.result(PATIENCE) == "later" and called == [first]


def test_a_callback_may_cancel_a_future_that_is_being_cancelled_with_its_own(make_pool, client):
    pool, answers = make_pool(after=client.submit(["sleep", 900])), []
    first, second = pool.sweep(abs, [1, 2])
    first.add_done_callback(lambda _: answers.append(second.cancel()))
    pool.shutdown(cancel_futures=True)
    assert answers == [True]


def test_a_forked_child_has_futures_of_its_own_and_cancels_none_of_its_parents(gpuce):
    program = f"""
import os, gpuce
client = gpuce.Client()
blocker = client.submit(["sleep", 900], gpus=1)
pool = gpuce.Executor(gpus=8)
parents = pool.submit(abs, -1)
if os.fork() == 0:
    client.update((own := pool.submit(abs, -2)).job, gpus=0)
    print(own.result({PATIENCE}), flush=True)
    pool.shutdown(cancel_futures=True)
else:
    os.wait()
    client.cancel(blocker)
    print(parents.result())
"""
    assert gpuce.execute(sys.executable, "-c", program).stdout == "2\n1\n"


def test_the_thread_does_not_wait_for_a_change_in_a_job_that_it_has_yet_to_look_at(pool, client, monkeypatch):
    """Or `shutdown` would wait with it, for a job that had ended before it was followed."""
    ended = [future.job for future in pool.sweep(abs, [1, 2]) if future.result()]
    follower, cursors, next_change = FutureFollower(client._connect), [], watching.next_change

    def noting(connection, ids, cursor, timeout):
        cursors.append(cursor)
        return next_change(connection, ids, None, timeout)

    monkeypatch.setattr("gpuce.client.executor.following.next_change", noting)
    pool.shutdown()
    cursors.clear()
    follower._unfinished[ended[0]] = [first := JobFuture(ended[0], follower)]
    first.add_done_callback(lambda _: follower._unfinished.update({ended[1]: []}))
    follower._run()
    assert cursors == [None, None]


def test_a_job_that_is_purged_just_before_its_reply_is_read_is_said_to_be(pool, client, monkeypatch):
    def purging(connection, job):
        client.purge(job)
        return read_reply(connection, job)

    monkeypatch.setattr("gpuce.client.executor.following.read_reply", purging)
    with pytest.raises(JobFailed, match="job 1 was purged before its result"):
        pool.submit(abs, 1).result()


def test_ctrl_c_leaves_a_with_block_at_once_and_the_job_goes_on(pool, gpuce):
    with pytest.raises(KeyboardInterrupt), pool:
        future = pool.submit(gated(), "go")
        raise KeyboardInterrupt
    assert not future.done()
    gpuce.write("go", "")
    assert future.result() == "go"
