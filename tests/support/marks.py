"""Marking as slow only some cases of a test, or some tests that a class inherits."""

import functools

import pytest


def slow_after(count, values):
    """For `parametrize` with one name: the quick run takes only the first few."""
    return [
        value if index < count else pytest.param(value, marks=pytest.mark.slow)
        for index, value in enumerate(values)
    ]


def slow_but(*names):
    """For a class: the quick run takes only the tests with these names."""

    def mark(suite):
        quick = [getattr(suite, name) for name in names]
        assert None not in quick, f"{suite.__name__} does not run all of {names}"
        for name in dir(suite):
            if name.startswith("test_") and (test := getattr(suite, name)) and test not in quick:
                setattr(suite, name, pytest.mark.slow(_copy(test)))
        return suite

    return mark


def _copy(test):
    """A mark on the test itself would reach every class that inherits it."""
    return functools.wraps(test)(lambda *self, **fixtures: test(*self, **fixtures))
