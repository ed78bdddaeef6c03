"""What ssh's complaints mean. All of its failures have status 255, so only its words tell them apart."""

from __future__ import annotations

import re

from gpuce.connections.answers import plain
from gpuce.model.errors import Unreachable

SSH_FAILED = 255
# So many of the last bytes are kept.
MOST_COMPLAINTS = 64 << 10
_REFUSED = re.compile(
    r"^\S+: Permission denied \(.*\)\.|^Received disconnect .*Too many authentication failures", re.MULTILINE
)
# What `LoginFiles.askpass` has ssh say in place of asking.
WOULD_PROMPT = "gpuce: the login asks a question"
_CHATTER = re.compile(
    r"debug\d: |OpenSSH_|Authenticated to |Transferred: |Bytes per second|Warning: Permanently added|Killed by signal"
)
# These only follow from a failure that an earlier line names.
_CONSEQUENCE = re.compile(r"kex_exchange_identification|Connection .* UNKNOWN port|stdio forwarding failed")


class LoginRefused(Unreachable):
    """Trying again might lock the account."""


class AgentMissing(Unreachable):
    """The login worked, but no agent started."""


def is_chatter(line: str) -> bool:
    return bool(_CHATTER.match(line))


def last_words(complaints: bytes) -> str:
    lines = [line.strip() for line in complaints.decode(errors="replace").splitlines()]
    lines = [line for line in lines if line and not is_chatter(line)]
    causes = [line for line in lines if not _CONSEQUENCE.match(line)] or lines
    return plain(causes[-1].removeprefix("ssh: ").rstrip("."), 200) if causes else ""


def login_failure(complaints: bytes, name: str, login: str) -> Unreachable:
    """`login` is the command with which the user logs in by hand."""
    text, words = complaints.decode(errors="replace"), last_words(complaints)
    if "Host key verification failed" in text and "IDENTIFICATION HAS CHANGED" in text:
        changed = re.search(r"[Hh]ost key for (\S+) has changed", text)
        host = plain(changed[1], 200) if changed else name
        return Unreachable(
            f"the host key of {host} has changed, so it may be another machine. If its administrator confirms "
            f"the change, run `ssh-keygen -R '{host}'` and then `{login}`"
        )
    if "REVOKED HOST KEY" in text:
        return Unreachable(f"the host key of {name} has been revoked; ask its administrator")
    if "Host key verification failed" in text:
        return Unreachable(f"the host key of {name} is not known here; run `{login}` to check and accept it")
    if refused := _REFUSED.search(text):
        why = plain(refused[0].rstrip(".").removeprefix("Received disconnect from "), 120)
        return LoginRefused(f"{name} refused the login ({why}); run `{login}`")
    if WOULD_PROMPT in text:
        return LoginRefused(f"the way to {name} asks for a password or a code; run `{login}`")
    if "Could not resolve hostname" in words:
        return Unreachable(f"cannot reach {name}: {words}; check the name and your network")
    if "administratively prohibited" in words:
        return Unreachable(
            f"the jump host of {name} forbids forwarding; ask its administrator for another way"
        )
    return Unreachable(f"cannot reach {name}: {words or 'ssh failed and did not say why'}")
