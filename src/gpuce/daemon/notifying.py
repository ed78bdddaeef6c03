"""`--notify` and `--notify-command`: checking them at submission, and telling of an ending."""

from __future__ import annotations

import asyncio
import json
import logging
from asyncio.subprocess import DEVNULL, PIPE
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec

import msgspec
from msgspec.structs import replace

from gpuce.api.calls import job_filter
from gpuce.api.types import JobsOutcome
from gpuce.daemon import bounds, messenger
from gpuce.daemon.access import Caller
from gpuce.daemon.jobreader import JobReader
from gpuce.daemon.messenger import MessengerOrder, NoticeText
from gpuce.daemon.remote import notifiable
from gpuce.daemon.selection import select
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import JobSpec, Principal, Submission
from gpuce.model.names import sweep_name
from gpuce.model.states import VERBS, State
from gpuce.queue.queue import Queue
from gpuce.store.chores import Chore
from gpuce.system import disk, owners
from gpuce.system.interpreter import python_command
from gpuce.targets import jobfiles
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

_MOST_URLS = 10
_FAILURES_NAMED = 10
_SENT_AT_ONCE = 4
_MOST_SAID = 1 << 13
_WORST_FIRST = State.FAILED, State.LOST, State.CANCELLED, State.SUCCEEDED
# Hashes of URLs that Apprise has understood, since one from the default settings comes with every submission.
_understood: set[int] = set()


def with_urls_hidden(spec: JobSpec, context: Context) -> JobSpec:
    """Moves them into the context, which is kept as a secret."""
    context.pop("notify", None)
    if len(spec.notify) > _MOST_URLS:
        raise Refused(f"notify: a job may have {_MOST_URLS} URLs, and this has {len(spec.notify):,}")
    if spec.notify:
        context["notify"] = list(spec.notify)
    return replace(spec, notify=tuple(map(messenger.scheme_of, spec.notify)))


async def check(context: Context, site: Site) -> None:
    """A mistake in a URL must not show only when a month's work has ended."""
    if not (urls := [url for url in context.get("notify", ()) if hash(url) not in _understood]):
        return
    if find_spec("apprise") is None:
        raise Refused(
            "--notify needs Apprise where the daemon runs: install gpuce's extra `notify`, or use --notify-command"
        )
    order: MessengerOrder = {"urls": urls, "commands": [], "may_redirect": False}
    if complaints := await _carry_out(order, owners.current_uid(), site.environ):
        raise Refused(f"notify: {complaints[0]}")
    _understood.update(map(hash, urls))


class Notifier:
    """A notice is sent after its ending is on the disk, and its chore is removed after that."""

    def __init__(self, queue: Queue, reader: JobReader, is_banned: Callable[[Principal], bool]) -> None:
        self._queue, self._site, self._notices = queue, queue.site, queue.notices
        self._reader, self._is_banned = reader, is_banned
        self._sending: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_SENT_AT_ONCE))

    async def run(self) -> None:
        while True:
            self._site.spawn(self._see_to(await self._notices.due.get()))

    async def _see_to(self, chore: Chore) -> None:
        await self._queue.durable()
        asking = self._notices.asking(chore.subject)
        if not asking or self._is_banned(owner := asking[0].owner):
            self._notices.was_read(chore)
            self._notices.done(chore)
            return
        outcome = await self._outcome(asking[0], int(chore.detail))
        with owners.on_behalf_of(owner.uid):
            contexts = await asyncio.to_thread(lambda: list(map(self._context, asking)))
        self._notices.was_read(chore)
        async with self._sending[owner.uid]:
            complaints = await self._send(asking, contexts, outcome)
        for complaint in complaints:
            log.warning("no notification for job %d: %s", chore.subject, complaint)
        if complaints and (job := self._queue.job(int(chore.detail))):
            self._queue.ledger.warn(job, [f"a notification failed: {complaint}" for complaint in complaints])
        self._notices.done(chore)

    async def _outcome(self, submission: Submission, last_id: int) -> JobsOutcome:
        caller = Caller(submission.owner, 0, ("", False, ""), admin=False)
        jobs = await select(self._queue.store, caller, job_filter([f"sweep:{submission.id}"]), looking=True)
        counts, last = await jobs.counts(), self._queue.job(last_id)
        failed = (
            await jobs.only(VERBS["retry"]).first(_FAILURES_NAMED) if VERBS["retry"] & counts.keys() else []
        )
        views = await self._reader.views_with_tails(caller, [last] if last else [])
        state = next((state for state in _WORST_FIRST if counts[state]), State.LOST)
        if submission.sweep:
            name = sweep_name(last) if last else ""
            tally = ", ".join(f"{counts[one]:,} {one}" for one in reversed(_WORST_FIRST) if counts[one])
            summary = f"sweep:{submission.id} ({name}) has ended: {tally}"
        else:
            name = last.name if last else ""
            summary = (
                f"job {submission.id} ({name}) {'was ' * (state in (State.LOST, State.CANCELLED))}{state}"
            )
        return {
            "id": submission.id,
            "sweep": submission.sweep,
            "name": name,
            "user": submission.owner.user,
            "state": state.value,
            "counts": {one.value: count for one, count in counts.items()},
            "summary": _one_line(summary),
            "job": views[0] if views else None,
            "failures": await self._reader.views_with_tails(caller, failed),
        }

    def _context(self, submission: Submission) -> Context | None:
        """It blocks."""
        with suppress(OSError, Refused, msgspec.ValidationError):
            found = msgspec.convert(
                disk.read_json(jobfiles.context_file(submission, self._site.home)), Context
            )
            bounds.check_context(found)
            return found
        return None

    async def _send(
        self, asking: list[Submission], contexts: list[Context | None], outcome: JobsOutcome
    ) -> list[str]:
        """Returns what went wrong."""
        owner, complaints = asking[0].owner, []
        if any(form.spec.notify and context is None for form, context in zip(asking, contexts, strict=True)):
            complaints.append("its URLs were stored with its variables, which are gone")
        urls = list({url: None for context in contexts if context for url in context.get("notify", ())})
        environ = next((context["environ"] for context in contexts if context), None)
        if owner.remote:
            # Its job could have rewritten the file.
            environ, wanted = None, len(urls)
            settings = self._site.settings
            sites_own = (settings.defaults_for(asking[0].spec.target) | settings.forced()).get("notify", ())
            urls = [url for url in urls if url in sites_own or notifiable.is_allowed(url, settings.serve)]
            complaints += ["the site does not allow one of its URLs"] * (len(urls) < wanted)
        order: MessengerOrder = {
            "urls": urls[:_MOST_URLS],
            "commands": list({form.spec.notify_command: None for form in asking if form.spec.notify_command}),
            "may_redirect": not owner.remote,
            "notice": _text(outcome, asking[0].spec.cwd, self._site.home.instance),
        }
        if order["urls"] or order["commands"]:
            complaints += await _carry_out(order, owner.uid, self._site.environ, environ)
        return complaints


def _text(outcome: JobsOutcome, folder: str, host: str) -> NoticeText:
    """It has no command and no log, since it may pass through other people's servers."""
    lines = [f"{outcome['summary']}, on {host}"]
    for job in outcome["failures"]:
        params = "".join(f" {name}={value}" for name, value in job["params"].items())
        lines.append(_one_line(f"job {job['id']}{params}: {job['reason'] or job['state']}"))
    if outcome["failures"]:
        lines.append(f"`gpuce why {'sweep:' * outcome['sweep']}{outcome['id']}` says more.")
    return {
        "title": f"gpuce: {outcome['summary']}",
        "body": "\n".join(lines),
        "succeeded": outcome["state"] == "succeeded",
        "outcome": json.dumps(outcome) + "\n",
        "folder": folder,
    }


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:300])


async def _carry_out(
    order: MessengerOrder, uid: int, daemons: Mapping[str, str], environ: Mapping[str, str] | None = None
) -> list[str]:
    """Returns the messenger's complaints. Without `environ`, it gets the variables of a login."""
    try:
        process = await asyncio.create_subprocess_exec(
            *python_command(messenger.__name__, site=True),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            cwd="/",
            env=environ or owners.login_environment(uid, daemons),
            start_new_session=True,
            **owners.spawn_options(uid),
        )
    except (OSError, ValueError, GpuceError) as error:
        return [f"its messenger could not be started: {error}"]
    assert process.stdin and process.stdout
    said = b""
    try:
        # It is its owner's process, so it may say any amount, or never end.
        async with asyncio.timeout(messenger.LONGEST_SECONDS + 30):
            process.stdin.write(json.dumps(order).encode())
            process.stdin.close()
            while len(said) < _MOST_SAID and (more := await process.stdout.read(_MOST_SAID)):
                said += more
            status = await process.wait()
    except TimeoutError:
        with suppress(ProcessLookupError):
            process.kill()
        return ["its messenger did not end"]
    lines = [_one_line(line) for line in said.decode(errors="replace").splitlines()[:_MOST_URLS]]
    return lines + [f"its messenger exited with status {status}"] * bool(status)
