"""A job's payload and its reply: a private file that goes to the program, and one that comes back."""

# A payload's name among the files that are copied or sent, and a reply's among the outputs that can be fetched.
PAYLOAD, REPLY = ".gpuce-payload", ".gpuce-reply"
# It names the caller's Python.
# A job inherits it just where it shares the caller's folders: not on a host, in a container or by file transfer.
PYTHON = "GPUCE_PYTHON"
# How the temporary file of an executor's call is named.
CALL_PREFIX = "gpuce-call-"
# Of either.
MOST_BYTES = 2 << 30
PAST_THE_LIMIT = (
    f"is past the limit of {MOST_BYTES >> 30} GiB; keep large data in files, and pass their paths"
)
# The parameter that tells a sweep's job which call to make, where the caller has labels that say more.
HIDDEN_CALL = "gpuce.call"


def labels_among(params: dict[str, str]) -> dict[str, str]:
    """The parameters that people are shown."""
    return {name: value for name, value in params.items() if name != HIDDEN_CALL}
