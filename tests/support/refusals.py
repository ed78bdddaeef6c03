"""A site's final refusal, which is long and has the words of a passing fault."""

FINAL_REFUSAL = (
    "Your project is temporarily closed, as its grant timed out: cannot connect it to an account, and one more job "
    "would exceed its limit. "
    + " ".join(f"See rule {number}." for number in range(1, 41))
    + " Try again next year."
)


def assert_is_whole(said):
    assert FINAL_REFUSAL in " ".join(said.split()), said
