"""The options of `site init`. They are remembered, so that a later run need give only what is to change."""

from __future__ import annotations

import os
import re

import msgspec
from msgspec import Struct

from gpuce.home import SYSTEM_LINK, SYSTEM_STATE
from gpuce.model.errors import Refused

CHOICES_FILE = "/etc/gpuce/site-init.json"
_USUAL_PATH = "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"


class SiteChoices(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # The folder of the installation's commands. The default is where the manual of 0.1 put them.
    commands: str = "/opt/gpuce/bin"
    state: str = SYSTEM_STATE
    shared_folder: str = ""
    name: str = ""
    target: str = ""
    # Folders to search before the usual ones, and other variables, for a batch system's commands.
    path: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    certificate: str = "/etc/gpuce/hostcert.pem"
    key: str = "/etc/gpuce/hostkey.pem"
    port: int = 8443

    def __post_init__(self) -> None:
        for path in self.state, self.certificate, self.key, *self.path:
            check_path(path)
        if self.shared_folder:
            check_path(self.shared_folder)
        for flag, word in ("--name", self.name), ("--on", self.target):
            if not re.fullmatch(r"[\w.-]{0,255}", word, re.ASCII):
                raise Refused(f"{flag} takes letters, digits, '-', '_' and '.', not {word[:60]!r}")
        for name, value in self.variables.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not value.isprintable():
                raise Refused(f"--env takes NAME=VALUE, all on one line, not {f'{name}={value}'[:60]!r}")
            if name == "PATH":
                raise Refused("give the PATH's folders with --path")
        if not 0 < self.port < 65536:
            raise Refused(f"--port takes a number from 1 to 65535, not {self.port}")

    @property
    def environ(self) -> dict[str, str]:
        """The daemon's."""
        passed = {"GPUCE_PASS": " ".join(self.variables)} if self.variables else {}
        return {"PATH": ":".join([*self.path, *_USUAL_PATH]), **self.variables, **passed}


def remembered() -> SiteChoices | None:
    try:
        with open(CHOICES_FILE, "rb") as file:
            return msgspec.json.decode(file.read(), type=SiteChoices)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, Refused) as error:
        raise Refused(
            f"{CHOICES_FILE} is damaged ({error}). Remove it, and run `gpuce site init` with all its options"
        ) from None


def current_choices() -> SiteChoices:
    """A site that was set up by hand keeps its state folder."""
    return remembered() or SiteChoices(
        state=os.readlink(SYSTEM_LINK) if os.path.islink(SYSTEM_LINK) else SYSTEM_STATE
    )


def check_path(path: str) -> None:
    """A unit's settings each quote in a way of their own, and some not at all."""
    if not path.startswith("/") or not path.isprintable() or re.search(r"""["'\\$:]| $""", path):
        raise Refused(
            f"a unit cannot name {path[:200]!r}; "
            "use a full path with no quote, backslash, $, colon or control character"
        )
