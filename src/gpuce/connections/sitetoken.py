"""The token of a site that is a target.

A site could use another's token there, so none is looked for in the variables or the usual places, which do not
say whom it is for. It is in the target's `token_file`, or else it was given for this address and has been kept.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress

from gpuce.connections.credentials import token_in
from gpuce.connections.travel.places import own_state_folder
from gpuce.model.errors import GpuceError, Unauthorized


class SiteToken:
    def __init__(self, url: str, environ: Mapping[str, str], token_file: str | None) -> None:
        self._kept = (
            f"{own_state_folder(environ)}/site-tokens/{hashlib.sha256(url.encode()).hexdigest()[:32]}"
        )
        self._file = token_file and os.path.expanduser(token_file)

    @property
    def was_given(self) -> bool:
        return bool(self._file) or os.path.exists(self._kept)

    def read(self) -> str:
        if not self.was_given:
            raise Unauthorized("no token has been given for it")
        return token_in(self._file or self._kept)

    def keep(self, token: str) -> None:
        folder, draft = os.path.dirname(self._kept), f"{self._kept}.{os.getpid()}"
        try:
            for one in os.path.dirname(folder), folder:
                os.makedirs(one, 0o700, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                file.write(token)
            os.rename(draft, self._kept)
        except OSError as error:
            raise GpuceError(f"cannot keep the token in {folder}: {error.strerror}") from None

    def forget(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._kept)
