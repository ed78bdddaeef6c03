"""What a job inherits from its submitter. It is apart from the other documents, since `submit` loads it."""

from typing import Any, Literal, Optional, TypedDict

from gpuce.model.variables import FileVariable

# What `run` says of its standard input. A job for which it is `needed` is refused where it cannot be given.
RunInput = Literal["offered", "needed"]


class HostsRequest(TypedDict):
    """What a host is to be asked for. It reads a script's directives itself, since it knows its scheduler."""

    # As a job file has them.
    options: dict[str, Any]
    # A `ScriptText`.
    script: Optional[dict[str, str]]


class Context(TypedDict, total=False):
    """What travels with a submission from its submitter. It holds secrets, so it is kept in a 0600 file."""

    environ: dict[str, str]
    # The variables that the job named, whose values may hold a sweep's parameters.
    named: dict[str, str]
    # Those of them that refer to variables which only the node knows.
    referring: list[FileVariable]
    # The copy of a batch script.
    script: str
    # The URLs of `--notify`.
    notify: list[str]
    for_host: HostsRequest
    # It came over REST, so `environ` is not its submitter's.
    remote: bool
    run_input: RunInput
    umask: int
    nice: int
    affinity: list[int]
    limits: dict[str, list[int]]
