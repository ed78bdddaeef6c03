"""The errors that users see. A message names the cause and, where there is one, the remedy."""

from __future__ import annotations

from collections.abc import Iterable


class GpuceError(Exception):
    """Something failed that was not the caller's mistake."""


class Unreachable(GpuceError):
    """Another machine did not answer, so a call that was sent to it may or may not have been carried out."""


class Refused(GpuceError):
    """A wrong call, an invalid job, or a request that cannot be honoured."""


class NotFound(Refused):
    """No such job, as far as this caller may know."""


class Forbidden(Refused):
    """This caller may not do that."""


class Unauthorized(Refused):
    """The caller's token is missing or does not hold."""


class TooLarge(Refused):
    """Past a stated limit on size."""


class NotRunnable(Refused):
    """The job's program cannot be started. `run` exits as a shell would."""

    status = 126


class NoProgram(NotRunnable):
    status = 127


# By the names under which they cross a connection.
KINDS = {
    kind.__name__: kind
    for kind in (GpuceError, Refused, NotFound, Forbidden, Unauthorized, TooLarge, NotRunnable, NoProgram)
}


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: what was probably meant, or nothing."""
    from difflib import get_close_matches

    # Dashes are no likeness. One slip in a word of three letters leaves only two thirds of it.
    word, spellings = word.lower().lstrip("-"), {name.lower().lstrip("-"): name for name in known}
    close = get_close_matches(word, spellings, n=1, cutoff=0.66 if len(word) == 3 else 0.75)
    close = close or [name for name in spellings if len(word) > 2 and name.startswith(word)]
    return f"; did you mean {spellings[close[0]]}?" if close else ""
