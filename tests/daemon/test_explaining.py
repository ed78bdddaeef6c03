"""What `why` of several jobs says that it has left out."""

from collections import Counter

from gpuce.daemon.explaining import left_out
from gpuce.model.states import State


def test_jobs_that_start_while_they_are_grouped_are_not_too_many():
    def waiting(counted, grouped):
        groups = [{"state": "waiting", "count": grouped}]
        return left_out(Counter({State.WAITING: counted}), [State.WAITING], groups)

    assert (waiting(200, 198), waiting(2500, 2000)) == ({}, {"waiting": 500})
