"""One user runs 0.1.1 and another this checkout, on the same cards."""

from gpuce.devices import claims
from gpuce.testing.driver import eventually
from tests.support.jobs import gated, open_gate, started, starts


def test_they_take_turns_and_never_share_a_card(make_driver, standin, released):
    standin.resize(1)
    old, new = make_driver(standin.environ), make_driver(standin.environ)
    old.program = released
    old.submit(*gated(gate="gate1"))
    started(old, 1)
    for (holder, job), (waiter, awaited) in [((old, 1), (new, 1)), ((new, 1), (old, 2))]:
        waiter.submit(*gated(gate=f"gate{awaited}"))
        eventually(lambda: claims.holder(f"{standin.uuids[0]}/next"), "the waiter to take the next turn")
        assert "held by a gpuce job" in waiter("why", awaited).stdout and starts(waiter, awaited) == 0
        open_gate(holder, f"gate{job}")
        started(waiter, awaited)
