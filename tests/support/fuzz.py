"""For property tests. They are seeded, unless GPUCE_FUZZ=N asks for N fresh examples of each."""

import os

from hypothesis import settings
from hypothesis import strategies as st

_PIECES = st.sampled_from(
    [*"\"\\'[]{}();,=./*?$%&# \n\0\udc80\u201c", "..", "//", "\\0", "-1", "1e99", "true", "undefined", "://["]
)


def examples(count):
    fresh = int(os.environ.get("GPUCE_FUZZ", 0))
    return settings(max_examples=fresh or count, derandomize=not fresh)


@st.composite
def damaged(draw, *samples):
    """One of the samples, with a few pieces cut out, put in or copied from elsewhere in it."""
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        at, other = (draw(st.integers(0, len(text))) for _ in range(2))
        piece = draw(_PIECES | st.text(max_size=2) | st.just(text[other : other + 12]))
        text = text[:at] + piece + text[at + draw(st.sampled_from([0, 0, 1, 2, 9])) :]
    return text
