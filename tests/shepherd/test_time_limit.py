"""A time limit that is changed while the job runs."""

import time

import pytest

from gpuce.shepherd.supervisor import Supervisor
from gpuce.shepherd.timelimit import Asker, LimitReport, followed
from gpuce.testing.driver import eventually


class NoEvents:
    def wait(self, timeout, waker):
        return []


@pytest.fixture
def job(monkeypatch):
    """One of an hour, with a warning ten minutes before, on a clock that the test sets."""

    class Job(Supervisor):
        now = 0
        warnings = 0

        def at(self, minutes):
            self.now = minutes * 60
            self.pause(0)
            return self.warnings, self.cause

        def _signal_catchers(self, number):
            self.warnings += 1
            return True

        def _reap(self):
            """The children of this process are other tests'."""

    made = None
    monkeypatch.setattr(time, "monotonic", lambda: made.now if made else 0)
    made = Job(NoEvents(), {"grace": 1, "spec": {"time": 3600, "signal": ("SIGUSR1", 600)}}, lambda: 1, print)
    return made


def test_a_job_that_was_warned_is_warned_again_before_its_raised_limit(job):
    assert [job.at(49), job.at(51)] == [(0, None), (1, None)]
    job.change_limit(7200)
    assert [job.at(61), job.at(111), job.at(119), job.at(121)] == [
        (1, None),
        (2, None),
        (2, None),
        (2, "timeout"),
    ]
    assert job.message == "reached its time limit of 2h"


def test_nothing_is_done_until_the_scheduler_has_been_asked(job):
    job.limit_stands = lambda: False
    assert job.at(61) == (0, None)
    job.limit_stands = lambda: True
    assert job.at(61) == (1, "timeout")


def test_time_that_the_scheduler_has_not_counted_is_given_back(job):
    job.at(45)
    job.change_limit(3600, used=15 * 60)
    assert [job.at(79), job.at(81), job.at(91)] == [(0, None), (1, None), (1, "timeout")]


def test_rounding_to_minutes_is_no_change():
    assert [followed(90, listed) for listed in (60, 120, 180)] == [60, 90, 180]


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("echo 1-02:00:00 4:05", LimitReport(93600, 245)),
        ("echo $LIMIT INVALID", LimitReport(600, None)),
        ("echo INVALID 1:00", None),
        ("no-such-command", None),
    ],
)
def test_the_schedulers_answer(command, answer):
    asker = Asker(command, {"LIMIT": "600"})
    eventually(asker.has_asked)
    assert asker.take_answer() == answer
