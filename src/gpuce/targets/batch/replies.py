"""What the older batch systems have in common: how their commands complain, and how they write amounts."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from subprocess import CompletedProcess
from typing import TypeVar

from gpuce.model.units import parse_size
from gpuce.targets.batch.scheduler import BatchSettings, Handover, Scheduler
from gpuce.targets.batch.shell import CommandFailed, Shell, failure, whole

T = TypeVar("T")

_LOOKS_LIKE_A_MODEL = re.compile(
    r"((gpu|nvidia|tesla)[_-]?)?([abhklmptv]\d{2,3}[a-z]{0,2}|[lt]4|[gr]tx\w+|mi\d{2,3}x?)([_-]\w+)?", re.I
)


def despite(harmless: str, shell: Shell, *command: str) -> str:
    """The output of a command on several jobs, which may fail if its every complaint matches `harmless`."""
    return tolerated(harmless, shell.run(command, ok=None))


def tolerated(harmless: str, result: CompletedProcess[str]) -> str:
    complaints = [line for line in (result.stderr or result.stdout).splitlines() if line.strip()]
    if result.returncode and not (complaints and all(re.search(harmless, line) for line in complaints)):
        raise failure(result)
    return result.stdout


def if_told(scheduler: Scheduler, shell: Shell, ask: Callable[[Shell], T]) -> T | None:
    """What `ask` learns of the site, or None if its commands fail although the scheduler answers others."""
    try:
        return ask(shell)
    except CommandFailed as error:
        if error.status is None:
            raise
    scheduler.find(shell, "gpuce.g" + "0" * 13, 1)
    # It may have come back only just now.
    with suppress(CommandFailed):
        return ask(shell)
    return None


def submitted(shell: Shell, handover: Handover, id_line: str) -> str:
    """The submit command's output. Any line but the id's is a word from the site, and goes to the user."""
    reply = shell(*handover.command, stdin="script") if handover.piped else shell(*handover.command)
    said = whole("\n".join(line for line in reply.splitlines() if not re.search(id_line, line)))
    if said and shell.remarks is not None:
        shell.remarks.append(said)
    return reply


def size(text: str | None) -> int | None:
    """`11441 MB`, `24681188kb` or `14.5G` in bytes. Anything else is unknown."""
    try:
        return parse_size(text)
    except ValueError:
        return None


def number(text: str | None, scale: float = 1) -> float | None:
    """The number that starts `35 C` or `5%`."""
    match = re.match(r"\d+(\.\d+)?", text or "")
    return float(match[0]) / scale if match else None


def moment(text: object) -> float | None:
    """Seconds since 1970, or a local time in any of the forms that these systems print."""
    if (plain := str(text).partition(".")[0].strip()).isdecimal():
        return int(plain) or None
    for form in "%a %b %d %H:%M:%S %Y", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S", "%m/%d/%Y %H:%M:%S":
        with suppress(ValueError, OverflowError):
            # A job that never started may be said to have started in 1970.
            return seconds if (seconds := time.mktime(time.strptime(plain, form))) > 86400 else None
    return None


def stated_model(features: Sequence[str], settings: BatchSettings) -> str | None:
    """The one of a node's features that the settings name as a GPU model."""
    stated = {*settings.gpu_models.values(), *settings.gpu_memory}
    return next((feature for feature in features if feature in stated), None)


def likely_model(features: Sequence[str]) -> str | None:
    return next((feature for feature in features if _LOOKS_LIKE_A_MODEL.fullmatch(feature)), None)


def log_to(folder: str, task: str) -> str:
    """A script's line that sends its complaints where the runner looks. Both arguments are shell text."""
    return f'[ -w "{folder}" ] && exec >>"{folder}/log.{task}" 2>&1'
