"""A job as a remote caller sends it."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from gpuce.model.sandbox import Sandbox
from gpuce.model.variables import FileVariable

UploadId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class RemoteJob(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`options` has the names of a job file. An input of `sandbox` whose source is its own name is from `upload`."""

    command: list[str] = []
    options: dict[str, Any] = {}
    # A sweep: each parameter's values, and shell lines in place of the command.
    params: dict[str, Any] = {}
    commands: list[str] | None = None
    # The lines of `--env-file`, which come before the option `env`.
    file_variables: list[FileVariable] = []
    sandbox: Sandbox = Sandbox()
    upload: UploadId | None = None
    vo: str | None = None
