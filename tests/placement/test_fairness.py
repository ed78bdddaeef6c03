import pytest

from gpuce.placement.fairness import interleave, recent_use


def line(use, weights):
    queues = {"ann": "AAAAAA", "bob": "BBBBBB"}
    return "".join(interleave(queues, use, {"ann": 1, "bob": 1, **weights}, lambda job: 1))


def test_equal_users_alternate_and_twice_the_weight_gets_twice_the_turns():
    assert line({}, {}) == "AB" * 6
    assert line({}, {"bob": 2})[:9].count("B") == 6
    assert line({"ann": 3600}, {}) == "BBBBBBAAAAAA"


def test_use_counts_half_after_each_half_life():
    day = 86400
    assert recent_use(2, 0, 10, 10, day) == pytest.approx(20, rel=1e-3)
    assert recent_use(2, 0, 10, 10 + 2 * day, day) == pytest.approx(5, rel=1e-3)
