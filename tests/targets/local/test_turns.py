"""Two Unix users, each with a private queue, on the same cards."""

import socket

import pytest

from gpuce.devices import claims
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import gated, open_gate, started, starts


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


def test_a_claim_whose_holder_never_listens_is_passed_over_until_it_goes(gpuce, standin):
    standin.resize(2)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(claims._address(standin.uuids[0]))
        assert gpuce("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
        job = gpuce.submit("--gpus", 2, "--", "true")
    assert gpuce.finish(job)["state"] == "succeeded"
