from hypothesis import given
from hypothesis import strategies as st

from gpuce.placement.dealing import Capacity, deal


def test_free_cards_are_filled_in_the_order_named():
    assert deal(3, {"a": Capacity(2, 0, 2), "b": Capacity(8, 0, 8)}) == {"a": 2, "b": 1}


def test_the_rest_go_by_the_cards_within_reach():
    places = {"small": Capacity(2, 0, 8), "large": Capacity(4, 2, 8), "taken": Capacity(0, 0, 64)}
    assert deal(46, places) == {"small": 12, "large": 34}


def test_jobs_that_wait_already_count():
    assert deal(1, {"a": Capacity(4, 0, 4, waiting=4), "b": Capacity(1, 0, 4)}) == {"b": 1}
    assert deal(4, {"a": Capacity(0, 2, 2, waiting=9), "b": Capacity(0, 2, 2, waiting=1)}) == {"b": 4}


def test_with_nothing_free_they_go_by_size_and_with_nothing_known_evenly():
    assert deal(8, {"a": Capacity(0, 0, 2), "b": Capacity(0, 0, 6), "away": Capacity()}) == {"a": 2, "b": 6}
    assert deal(4, {"a": Capacity(), "b": Capacity()}) == {"a": 2, "b": 2}


few = st.integers(0, 9)


@given(st.integers(0, 1_000_000), st.lists(st.builds(Capacity, few, few, few, few), min_size=1, max_size=4))
def test_every_job_is_dealt_and_none_waits_beside_a_spare_card(count, capacities):
    places = {str(number): one for number, one in enumerate(capacities)}
    dealt = deal(count, places)
    assert dealt.total() == count
    if any(dealt[name] > one.spare for name, one in places.items()):
        assert all(dealt[name] >= one.spare for name, one in places.items())
