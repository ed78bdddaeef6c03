"""An attempt's life, with no processes and no sleeping."""

from math import inf

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuce.model.life import (
    Acknowledged,
    Cancel,
    Ended,
    Held,
    InTouch,
    Life,
    Missing,
    NeverStarted,
    OutOfTouch,
    Phase,
    Queued,
    Running,
    Started,
    StopRequest,
    Suspended,
    Tick,
    Timing,
)
from gpuce.queue.life import Close, GiveUp, Show, TellToStop, advance, outcome
from gpuce.store.jobs import life_document

TIMING = Timing(max_run=100, max_hold=300, force_after=15, force_every=30, patience=90)
ASK, FORCE = TellToStop(False), TellToStop(True)
REPORTS = {
    "accepted": Acknowledged("7", "queued on slurm"),
    "queued": Queued("queued on slurm"),
    "held": Held("held on slurm"),
    "running": Running(),
    "started": Started({"node": "n1"}),
    "suspended": Suspended(),
}
# The phase after each report. A dash is no change.
TABLE = """
            accepted  queued  held  running   started  suspended
offered     queued    queued  held  starting  running  suspended
queued      -         -       held  starting  running  suspended
held        -         queued  -     starting  running  suspended
starting    -         queued  held  -         running  suspended
running     -         -       -     -         -        suspended
suspended   -         -       -     running   -        -
"""
HEADER, *ROWS = map(str.split, TABLE.strip().splitlines())


def new(phase=Phase.OFFERED):
    return Life(target="slurm", handle={}, opened_at=0, phase=phase)


def live(*script, until=0, timing=TIMING):
    """Gives each event at its second, and a tick every second. Returns what the target is told, and when."""
    life, told = new(), []
    for now in range(until + 1):
        for event in *(event for at, event in script if at == now), Tick():
            life, instructions = advance(life, event, now, timing)
            told += [(now, one) for one in instructions if isinstance(one, TellToStop | GiveUp)]
    return life, told


def closed(life, event):
    (close,) = advance(life, event, 1000, TIMING)[1]
    return close.outcome


@pytest.mark.parametrize(
    ("phase", "report", "expected"),
    [(row[0], report, cell) for row in ROWS for report, cell in zip(HEADER, row[1:], strict=True)],
)
def test_each_report_in_each_phase(phase, report, expected):
    life, _ = advance(new(Phase(phase)), REPORTS[report], 0, TIMING)
    assert life.phase == (phase if expected == "-" else expected)


def test_the_table_has_every_phase():
    assert [row[0] for row in ROWS] == list(Phase)


def test_a_cancel_asks_first_and_then_insists_until_the_end():
    life, told = live((0, REPORTS["started"]), (5, Cancel("mine")), (9, Cancel("again")), until=85)
    assert told == [(5, ASK), (20, FORCE), (50, FORCE), (80, FORCE)]
    assert closed(life, Ended({"signal": 15})) == Show("cancelled", "cancelled", "mine")


def test_a_cancel_is_given_again_once_the_target_has_the_attempt():
    _, told = live((0, Cancel("mine")), (10, REPORTS["accepted"]), until=25)
    assert told == [(0, ASK), (10, ASK), (25, FORCE)]


def test_a_new_daemon_sees_a_stored_cancel_through():
    stored = Life(
        target="t", handle={}, opened_at=0, phase=Phase.RUNNING, stop=StopRequest("cancelled", "mine")
    )
    assert advance(stored, Tick(), 5000, TIMING)[1] == [ASK]


def test_the_time_limit_does_not_run_in_the_queue_or_while_suspended():
    script = (0, REPORTS["accepted"]), (50, REPORTS["started"]), (60, Suspended()), (160, Running())
    life, told = live(*script, until=255)
    assert told == [(251, ASK)]
    assert closed(life, Ended({"cause": "cancelled"})) == Show(
        "failed", "timeout", "it reached its time limit"
    )
    assert closed(life, Ended({"exit_code": 0})) == Show("succeeded")


def test_time_that_passed_before_the_report_counts():
    assert live((0, Started({}, ago=95)), until=10)[1] == [(6, ASK)]


def test_the_sites_limit_runs_while_suspended():
    life, told = live((0, REPORTS["started"]), (1, Suspended()), until=305)
    assert told == [(301, ASK)] and "site's time limit" in closed(life, Ended({"signal": 15})).reason


@pytest.mark.parametrize(
    ("receipt", "code"),
    [
        ({"cause": "cancelled", "seconds": 102}, "timeout"),
        ({"signal": 9, "seconds": 116}, "timeout"),
        ({"exit_code": 0, "seconds": 95}, None),
        ({"exit_code": 3, "seconds": 95}, "exit_code"),
        ({"signal": 9, "seconds": 95}, "signal"),
        ({"cause": "cancelled", "seconds": 95}, "cancelled"),
        ({"cause": "lost", "seconds": 500}, "lost"),
    ],
)
def test_an_attempt_that_is_out_of_touch_is_stopped_at_its_limit_and_may_have_ended_before(receipt, code):
    life, told = live((0, REPORTS["started"]), (90, OutOfTouch()), until=120)
    assert told == [(101, ASK), (116, FORCE)]
    assert closed(life, Ended(receipt)).code == code


def test_an_attempt_that_hides_before_its_start_is_stopped_and_one_whose_target_is_down_is_not():
    accepted, hiding = (0, REPORTS["accepted"]), OutOfTouch(hidden=True)
    life, told = live(accepted, (10, hiding), (50, InTouch()), (50, hiding), until=115)
    assert told == [(111, ASK)] and "hid it" in closed(life, Ended({"cause": "cancelled"})).reason
    assert live(accepted, (10, hiding), (90, REPORTS["accepted"]), until=300)[1] == []
    assert live(accepted, (10, OutOfTouch()), until=300)[1] == []


def test_a_missing_attempt_is_given_up_once_and_a_sign_of_life_starts_the_wait_anew():
    script = (0, Missing()), (40, Missing()), (80, InTouch()), (81, Missing()), (120, Missing())
    assert live(*script, until=400)[1] == [(172, GiveUp())]


@pytest.mark.parametrize(
    ("phase", "state"), [("offered", "waiting"), ("queued", "waiting"), ("held", "held")]
)
def test_an_attempt_that_never_started_leaves_its_job_as_it_was(phase, state):
    assert closed(new(Phase(phase)), NeverStarted()) == Show(state)


@pytest.mark.parametrize(
    ("receipt", "stop", "expected"),
    [
        ({"exit_code": 0}, StopRequest("cancelled", "mine"), ("succeeded", None)),
        ({"exit_code": 0, "cause": "timeout"}, None, ("failed", "timeout")),
        ({"exit_code": 3}, None, ("failed", "exit_code")),
        ({"signal": 9}, None, ("failed", "signal")),
        ({"signal": 15}, StopRequest("cancelled", "mine"), ("cancelled", "cancelled")),
        ({"cause": "lost"}, None, ("lost", "lost")),
    ],
)
def test_the_outcome_of_a_receipt(receipt, stop, expected):
    shown = outcome(receipt, stop)
    assert (shown.state, shown.code) == expected


EVENTS = st.sampled_from(
    [*REPORTS.values(), OutOfTouch(), InTouch(), Missing(), Cancel("mine"), Tick(), Tick()]
)


@settings(max_examples=300)
@given(st.lists(st.tuples(EVENTS, st.integers(0, 60)), max_size=40), st.sampled_from([TIMING, Timing()]))
def test_no_order_of_events_breaks_a_rule(history, timing):
    life, now, started, cancelled, asked_at = new(), 0, False, False, inf
    for event, pause in history:
        now += pause
        life, instructions = advance(life, event, now, timing)
        started |= life.phase is Phase.RUNNING
        cancelled |= isinstance(event, Cancel)
        asked_at = now if ASK in instructions else asked_at

        assert not any(isinstance(one, Close) for one in instructions), "only its target can end it"
        assert not started or life.phase in (Phase.RUNNING, Phase.SUSPENDED)
        assert FORCE not in instructions or now >= asked_at + timing.force_after
        assert (life.stop is not None) == (asked_at < inf)
        assert cancelled or timing is TIMING or life.stop is None
        assert 0 <= life.clocks.ran <= life.clocks.held <= now
    if cancelled:
        assert closed(life, Ended({"signal": 15})).state == closed(life, NeverStarted()).state == "cancelled"


def test_a_new_daemon_goes_on_from_the_time_that_was_stored():
    life, _ = live((0, REPORTS["started"]), (10, Suspended()), (30, Running()), until=70)
    stored = msgspec.json.decode(life_document(life), type=Life)
    assert stored.spent == (40, 60)
    stored, _ = advance(stored, Tick(), 5000, TIMING)
    assert advance(stored, Tick(), 5060, TIMING)[1] == []
    assert advance(stored, Tick(), 5061, TIMING)[1] == [ASK]
