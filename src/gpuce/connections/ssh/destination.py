"""The address ssh://[USER@]HOST[:PORT]."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuce.model.errors import Refused

SCHEME = "ssh://"
# ssh puts these words into a shell's command where the settings have a ProxyCommand, so few characters may pass.
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.+@%-]*)@)?"
    r"(?:(?P<host>\w[\w.+-]*)|\[(?P<ipv6>[0-9A-Fa-f.]*:[0-9A-Fa-f:.]+(?:%\w[\w.-]*)?)\])"
    r"(?::(?P<port>[0-9]{1,5}))?/?"
)


class SshDestination(NamedTuple):
    """What it leaves out is left to the user's settings, for which `host` may be an alias."""

    host: str
    user: str | None = None
    port: int | None = None

    @classmethod
    def parse(cls, address: str) -> SshDestination:
        """The scheme may be left out."""
        found = _ADDRESS.fullmatch(address.removeprefix(SCHEME)) if len(address) < 500 else None
        if not found or not 0 < int(found["port"] or 22) < 1 << 16:
            # The message leaves the address out, since the mistake may be a password in it.
            raise Refused("an SSH destination is [USER@]HOST[:PORT], with no password, path or option")
        return cls(
            found["host"] or found["ipv6"], found["user"], int(found["port"]) if found["port"] else None
        )

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.user}@" * bool(self.user) + host + f":{self.port}" * bool(self.port)

    @property
    def arguments(self) -> list[str]:
        """For ssh. No option can follow them."""
        user = ["-l", self.user] if self.user else []
        port = ["-p", str(self.port)] if self.port else []
        return [*user, *port, "--", self.host]
