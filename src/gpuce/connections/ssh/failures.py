"""What ssh's complaints mean. All of its failures have status 255, so only its words tell them apart."""

from __future__ import annotations

import re

from gpuce.connections.answers import plain
from gpuce.model.errors import Unreachable

SSH_FAILED = 255
# So many of the last bytes are kept.
MOST_COMPLAINTS = 64 << 10
_REFUSED = re.compile(
    r"^\S+: (Permission denied \(.*\))\.|^Received disconnect .*(Too many authentication failures)",
    re.MULTILINE,
)
# What `ssh -v` says just before it sends the user's name, and once a host or a jump host has let the user in.
_AUTHENTICATING, _AUTHENTICATED = "SSH2_MSG_SERVICE_ACCEPT received", "Authenticated to "
# As opposed to a link that has fallen silent.
_DROPPED = re.compile(r"^(Connection (closed|reset) by|Received disconnect) .*", re.MULTILINE)
# systemd's words for a machine that lets nobody in for the moment.
_REBOOTING = re.compile(r"System is (booting up|going down)")
# What `LoginFiles.askpass` has ssh say in place of asking.
WOULD_PROMPT = "gpuce: the login asks a question"
_CHATTER = re.compile(
    r"debug\d: |OpenSSH_|Authenticated (to|using) |Transferred: |Bytes per second|"
    r"Warning: Permanently added|Killed by signal"
)
# These only follow from a failure that an earlier line names.
_CONSEQUENCE = re.compile(r"kex_exchange_identification|Connection .* UNKNOWN port|stdio forwarding failed")


class LoginRefused(Unreachable):
    """Trying again might lock the account."""


class AgentMissing(Unreachable):
    """The login worked, but no agent started."""


def out_of_reach(name: str, why: str) -> Unreachable:
    return Unreachable(f"{name} is out of reach: {why}")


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
        return LoginRefused(
            f"{name} refused the login ({plain(refused[1] or refused[2], 120)}); run `{login}`"
        )
    if WOULD_PROMPT in text:
        return LoginRefused(f"the way to {name} asks for a password or a code; run `{login}`")
    unfinished_login = text.rpartition(_AUTHENTICATED)[2].partition(_AUTHENTICATING)[2]
    if rebooting := _REBOOTING.search(unfinished_login):
        return out_of_reach(name, f"the system is {rebooting[1]}")
    if dropped := _DROPPED.search(unfinished_login):
        return LoginRefused(f"{name} refused the login ({plain(dropped[0].strip(), 120)}); run `{login}`")
    if "Could not resolve hostname" in words:
        return out_of_reach(name, f"{words}; check the name and your network")
    if "administratively prohibited" in words:
        return Unreachable(
            f"the jump host of {name} forbids forwarding; ask its administrator for another way"
        )
    return out_of_reach(name, words or "ssh failed and did not say why")
