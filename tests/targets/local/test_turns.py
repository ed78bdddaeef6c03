"""Two Unix users, each with a private queue, on the same cards."""

import asyncio
import os
import signal
import socket
import stat
import time

import pytest

from gpuce.devices import claims
from gpuce.model.device import Device, Need
from gpuce.placement.policy import HeldResources, NodeState, Shape, Waiting
from gpuce.targets.local.turns import SILENT_SECONDS, Rival, Turns
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import cards, gated, open_gate, started, starts, states


@pytest.fixture
def users(make_driver, standin):
    standin.resize(1)
    return [make_driver(standin.environ, needs.as_user(uid)) for uid in (54321, 54322)]


def test_two_users_take_turns_although_utilisation_lags(users, standin):
    first, second = users
    for user in users:
        # Long enough for the most loaded machine.
        user.configure('[idle]\nutilization_lag = "5m"')
    first.sweep("--param", "n=1..2", *gated(gate="gate{n}"))
    started(first, 1)
    standin.set(0, util=100)
    second.sweep("--param", "n=1..2", *gated(gate="gate{n}"))
    assert "a gpuce job of 54321's" in second("why", 1).stdout
    assert second.json("gpus")[0]["state"] == "allocated"
    assert second.show(1)["user"] == "54322"

    for (holder, job), (waiter, awaited) in [((first, 1), (second, 1)), ((second, 1), (first, 2))]:
        eventually(lambda: claims.holder(f"{standin.uuids[0]}/next"), "the waiter to take the next turn")
        assert starts(waiter, awaited) == 0
        open_gate(holder, f"gate{job}")
        started(waiter, awaited)
    assert starts(second, 2) == 0


def gathering(users, standin):
    """The first user's sweep has one of two cards, and the second user's job keeps the other idle."""
    first, second = users
    standin.resize(2)
    first.sweep("--param", "n=1..4", *gated(gate="gate{n}"))
    started(first, 1), started(first, 2)
    second.submit("--gpus", 2, *gated())
    eventually(lambda: all(claims.holder(f"{uuid}/next") for uuid in standin.uuids))
    open_gate(first, "gate1")
    eventually(lambda: "it is another user's turn" in (first.show(3)["reason"] or ""))


@pytest.mark.slow
def test_a_job_gathers_its_cards_from_another_users_sweep(users, standin):
    first, second = users
    gathering(users, standin)
    assert "a job of 54322's" in first("why", 3).stdout
    time.sleep(2 * SILENT_SECONDS)  # Past the time for which a waiter that says nothing keeps its turn.
    open_gate(first, "gate2")
    assert cards(second.reach(1, "running")) == [0, 1]
    assert states(first, "3-4") == ["waiting"] * 2
    open_gate(second)
    started(first, 3), started(first, 4)


@pytest.mark.slow
def test_a_waiter_that_hangs_while_it_gathers_blocks_nobody(users, standin):
    first, second = users
    gathering(users, standin)
    os.kill(daemon := second.daemon_pid(), signal.SIGSTOP)
    try:
        started(first, 3)
    finally:
        os.kill(daemon, signal.SIGCONT)


def test_a_turn_goes_to_whoever_has_waited_longer(standin):
    card = Device("nvidia", 0, standin.uuids[0])
    job = Waiting(1, Shape(Need(gpus=1), frozenset([card.uuid])))
    node = NodeState([card], [HeldResources((card.uuid,))], 1, 1)

    async def contest():
        woken = asyncio.Event()
        older, younger = Turns(lambda _: woken.set()), Turns(lambda _: woken.set())
        older.wait_for([job], node, [card.uuid])
        older.give_up()
        while not younger.whose_turn([card.uuid]) or older.whose_turn([card.uuid]):
            for turns in younger, older:
                turns.wait_for([job], node, [card.uuid])
            await woken.wait()
            woken.clear()
        older.wait_for([job], node, [card.uuid])
        assert younger.claim([card], 0) is None
        held = older.claim([card], 0)
        assert held
        claims.release(held)

    asyncio.run(contest())


def test_a_turn_stands_while_its_holder_answers_and_briefly_if_it_never_has():
    silent = Rival("ann", asked_at=100, deferred_at=200)
    assert [silent.keeps_turn(now) for now in (200.9, 201.1)] == [True, False]
    assert Rival("ann", since=5, deferred_at=200).keeps_turn(1e9)
    assert [Rival("ann", since=5, asked_at=100).keeps_turn(now) for now in (104, 106)] == [True, False]


def test_only_a_few_sharing_jobs_pass_a_waiter():
    waiters = [Rival("ann", since=5, deferred_at=200, shared=True, passes=passes) for passes in (0, 7, 8)]
    assert [waiter.keeps_turn(300) for waiter in waiters] == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("request_", [(), ("--share", "--gpu-mem", "1G")])
def test_queues_in_two_network_namespaces_keep_apart(make_driver, standin, folder, request_):
    needs.root()
    needs.programs("unshare")
    standin.resize(2)
    (folder / "dev").mkdir()
    for index in range(2):
        standin.set(index, minor=index)
        os.mknod(folder / f"dev/nvidia{index}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    first, second = make_driver(standin.environ), make_driver(standin.environ, ["unshare", "--net"])
    started(first, first.submit(*request_, *gated()))
    assert cards(second.finish(second.submit(*request_, "--", "true"))) == [1]
    both = second.submit("--gpus", 2, *gated())
    # The job itself holds the lock.
    first("daemon", "stop")
    eventually(lambda: "another network namespace" in second("why", both).stdout)
    open_gate(first)
    started(second, both)


@pytest.mark.slow
def test_a_user_cannot_reach_the_queue_of_another(users):
    first, second = users
    first("ls")
    assert "Permission denied" in second("ls", env={"GPUCE_HOME": str(first.home)}, status=1).stderr


def test_a_turn_that_is_never_used_blocks_nobody(gpuce, standin):
    standin.resize(1)
    turn = claims.take(f"{standin.uuids[0]}/next")
    try:
        gpuce("run", "--", "true")
    finally:
        turn.close()


@pytest.mark.slow
def test_a_claim_whose_holder_never_listens_is_passed_over_until_it_goes(gpuce, standin):
    standin.resize(2)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(claims._address(standin.uuids[0]))
        assert gpuce("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
        job = gpuce.submit("--gpus", 2, "--", "true")
    assert gpuce.finish(job)["state"] == "succeeded"
