"""The screen of `top`, and its keys.

A line is chosen by its id and not by its place, so a key acts on the job that is marked however the rows have moved.
"""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Static

from gpuce.api.calls import Verb
from gpuce.api.listing import ListingRow
from gpuce.api.types import Changed, JobView
from gpuce.cli.output import printable, tally
from gpuce.cli.rowtext import row_state, row_view
from gpuce.cli.top import drawing
from gpuce.cli.top.drawing import GREEN, GREY, RED, YELLOW, cell, describe, paragraph, title
from gpuce.cli.top.feeds import ControlSender, Feed, FeedSource
from gpuce.cli.top.panes import Confirmation, LinesPane, LogPane, QueuePane
from gpuce.cli.top.sources import (
    CardSource,
    LogLine,
    LogSource,
    QueueLine,
    QueueQuestion,
    QueueSource,
    QueueState,
)
from gpuce.model.errors import Refused
from gpuce.model.states import VERBS
from gpuce.model.units import counted

T = TypeVar("T")
_DONE = {"cancel": "cancelled", "hold": "held", "release": "released", "retry": "requeued"}
_NOTICE_SECONDS = 6.0


class TopApp(App[Refused]):
    """It ends with a refusal if the target that it was given is refused."""

    TITLE = "gpuce top"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "#queue"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,space", "open", "Open", key_display="enter"),
        Binding("c", "control('cancel')", "Cancel"),
        Binding("h", "control('hold')", "Hold"),
        Binding("u", "control('release')", "Release"),
        Binding("r", "control('retry')", "Retry"),
        Binding("l", "enlarge_log", "Log"),
        Binding("m", "mine", "Mine"),
        Binding("q", "quit", "Quit"),
        Binding("escape", "enlarge_log(False)", show=False),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, environ: Mapping[str, str], target: str | None = None, mine: bool = False) -> None:
        super().__init__()
        self.cards_pane, self.queue_pane, self.log_pane = (
            LinesPane("cards"),
            QueuePane("queue"),
            LogPane("log"),
        )
        self.notice, self._notice_line = Text(), Static(id="notice")
        self.state: QueueState | None = None
        self.chosen: QueueLine | None = None
        # Where the chosen line is, or last was. It is None until a line has been chosen.
        self._place: int | None = None
        self._environ, self._question = dict(environ), QueueQuestion(target, mine)
        self._log_source: LogSource | None = None
        self._log_feed: Feed[list[LogLine]] | None = None
        self._drawn_log: Feed[list[LogLine]] | None = None
        # What the last key led to, and until when that is shown.
        self._said, self._said_until = Text(), 0.0
        self._usable_keys: object = None

    def compose(self) -> ComposeResult:
        yield from (self.cards_pane, self.queue_pane, self.log_pane, self._notice_line, Footer())

    def on_mount(self) -> None:
        self.theme, self.animation_level, self._notice_line.display = "tokyo-night", "none", False
        self._cards_feed = self._feed(CardSource(self._question.target), self._draw_cards)
        self._queue_feed = self._feed(QueueSource(self._question, lambda: self.chosen), self._draw_queue)
        self._sender = ControlSender(self._environ)
        self.set_interval(1, self._tick)
        if not self.is_headless:
            # Otherwise `kill` would leave the terminal unusable.
            leave = partial(self.exit, return_code=128 + signal.SIGTERM)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leave)

    def on_unmount(self) -> None:
        for one in self._cards_feed, self._queue_feed, self._log_feed, self._sender:
            if one:
                one.stop()

    def on_lines_pane_resized(self) -> None:
        self._draw_cards()
        self._draw_queue()
        if self.chosen and self._place is not None:
            self.queue_pane.reveal(self._place)

    def on_queue_pane_clicked(self, message: QueuePane.Clicked) -> None:
        if self.state and message.place < len(self.state.lines):
            self._choose(self.state.lines[message.place])

    # The keys

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """None dims a key that does not apply to the chosen line."""
        line = self.chosen
        if action == "control":
            return bool(line and line.row and _affected(line.row, str(parameters[0]))) or None
        return True

    def action_move(self, by: int) -> None:
        if self.state and (lines := self.state.lines):
            # The line after one that has gone is in its place.
            place = (self._place or 0) + by - (self.chosen is None and by > 0)
            self._choose(lines[min(max(place, 0), len(lines) - 1)])

    def action_move_page(self, by: int) -> None:
        self.action_move(by * max(self.queue_pane.size.height - 2, 1))

    def action_open(self) -> None:
        """What Enter does."""
        if (line := self.chosen) is None:
            return
        if line.row is None:
            extended = {**self._question.extended, line.key: self._question.extended.get(line.key, 0) + 1}
            # The mark would otherwise move on with this line, past the new ones.
            self.action_move(-1)
            self._ask(self._question._replace(extended=extended))
        elif line.row["sweep"]:
            self.action_unfold(line.key not in self._question.opened)
        else:
            self.action_enlarge_log()

    def action_unfold(self, wanted: bool) -> None:
        """The sweep that the chosen line is, or is under."""
        key, opened = self.chosen and (self.chosen.parent or self.chosen.key), self._question.opened
        for line in self.state.lines if self.state else ():
            if line.key == key and line.row and line.row["sweep"] and wanted != (key in opened):
                self._choose(line)
                self._ask(self._question._replace(opened=opened ^ {line.key}))

    def action_mine(self) -> None:
        self.chosen = self._place = self.state = None
        self._ask(self._question._replace(mine=not self._question.mine))

    def action_enlarge_log(self, wanted: bool | None = None) -> None:
        enlarged = self.queue_pane.display if wanted is None else wanted
        self.cards_pane.display = self.queue_pane.display = not enlarged
        (self.log_pane if enlarged else self.queue_pane).focus()

    def action_control(self, verb: Verb) -> None:
        if (line := self.chosen) is None or (row := line.row) is None:
            return

        def send(confirmed: bool | None) -> None:
            if confirmed:
                self._say(f"asking to {verb} {describe(row)}", GREY, seconds=float("inf"))
                self._sender.send(verb, line.key, partial(self.call_later, self._report, verb, row))

        # A sweep's retry may queue thousands of jobs that were cancelled.
        if verb == "cancel" or (verb == "retry" and row["sweep"]):
            which = tally(_affected(row, verb)) if row["sweep"] else row_state(row)
            question = f"{verb.capitalize()} {describe(row)}?"
            about = printable(f"{which}; submitted by {row_view(row)['user']}")
            self.push_screen(Confirmation(Text.assemble((question, "bold"), "\n", about)), send)
        else:
            send(True)

    def _report(self, verb: Verb, row: ListingRow, result: Changed) -> None:
        if result["problems"]:
            self._say(result["problems"][0], RED)
        elif not result["count"]:
            self._say(f"there was nothing to {verb} in {describe(row)}", YELLOW)
        else:
            some = f"{counted(result['count'], 'job')} of " if row["sweep"] else ""
            self._say("; ".join([f"{_DONE[verb]} {some}{describe(row)}", *result["warnings"][:1]]), GREEN)
        self._ask(self._question)

    def _say(self, text: str, colour: str, seconds: float = _NOTICE_SECONDS) -> None:
        self._said, self._said_until = Text.assemble(*cell(text, colour)), time.monotonic() + seconds
        self._draw_notice()

    # Asking

    def _feed(self, source: FeedSource[T], draw: Callable[[], None]) -> Feed[T]:
        return Feed(self._environ, source, partial(self.call_later, draw))

    def _ask(self, question: QueueQuestion) -> None:
        """For an answer at once."""
        earlier, self._question = self._queue_feed, question
        earlier.stop()
        self._queue_feed = self._feed(QueueSource(question, lambda: self.chosen), self._draw_queue)
        self._queue_feed.answered_at = earlier.answered_at

    def _choose(self, line: QueueLine) -> None:
        self.chosen = line
        self._draw_queue()
        self.queue_pane.reveal(self._place or 0)

    def _follow(self, job: JobView | None) -> None:
        source = self._log_source
        if source and job and (source.job["id"], source.job["attempts"]) == (job["id"], job["attempts"]):
            source.job = job
            return
        if self._log_feed:
            self._log_feed.stop()
        self._log_source = LogSource(job) if job and not _why_no_log(job) else None
        self._log_feed = self._feed(self._log_source, self._draw_log) if self._log_source else None

    # Drawing

    def _tick(self) -> None:
        """Nothing else would say that an answer is late."""
        if self._cards_feed.is_late:
            self._draw_cards()
        if self._log_feed and self._log_feed.is_late:
            self._draw_log()
        self._draw_notice()

    def _draw_cards(self) -> None:
        feed, pane = self._cards_feed, self.cards_pane
        if isinstance(feed.error, Refused) and feed.latest is None and self._question.target:
            self.exit(feed.error)
        heading, trouble = drawing.cards_title(feed.latest or []), _trouble(feed)
        pane.entitle(title("Cards", cell(_silence(feed), RED)) if trouble else heading)
        lines = paragraph(trouble, RED, pane.columns) if feed.error else []
        if feed.latest:
            lines += drawing.card_lines(feed.latest, pane.columns, headed=self.size.height > 24)
        elif not feed.error:
            said = "reading them" if feed.latest is None else "no GPU that you may use; `gpuce gpus` says why"
            lines += paragraph(said, GREY, pane.columns)
        pane.show(lines)

    def _draw_queue(self) -> None:
        pane, question = self.queue_pane, self._question
        self.state = state = self._queue_feed.latest or self.state
        name = ("Your jobs" if question.mine else "Jobs") + f" on {question.target}" * bool(question.target)
        # The counts are of all targets.
        pane.entitle(title(name, drawing.counts_cell(state.counts if state and not question.target else {})))
        before = self._place
        self._find_chosen(state.lines if state else [])
        if state and state.lines:
            key = self.chosen and self.chosen.key
            pane.show(drawing.queue_lines(state, question.opened, key, pane.columns))
        else:
            pane.show(
                paragraph("no jobs; `gpuce submit` queues one" if state else "asking", GREY, pane.columns)
            )
        if self._place not in (None, before):
            pane.reveal(self._place or 0)
        self._follow(self.chosen.row["job"] if self.chosen and self.chosen.row else None)
        self._draw_log()
        self._draw_notice()
        usable = [self.check_action("control", (verb,)) for verb in _DONE]
        if usable != self._usable_keys:
            self._usable_keys = usable
            self.screen_stack[0].refresh_bindings()

    def _find_chosen(self, lines: list[QueueLine]) -> None:
        """If it has gone, no other takes its place, since a key that was meant for it may be on its way."""
        if self._place is None and lines:
            self.chosen = lines[0]
        key, self.chosen = self.chosen and self.chosen.key, None
        for place, line in enumerate(lines):
            if line.key == key:
                self._place, self.chosen = place, line

    def _draw_log(self) -> None:
        pane, feed, row = self.log_pane, self._log_feed, self.chosen and self.chosen.row
        name, width = describe(row) if row else "Log", pane.columns
        if not pane.following and feed is self._drawn_log:
            pane.entitle(title(name, cell("scrolled back; End follows it again", YELLOW)))
            return
        if row and row["sweep"]:
            lines = drawing.sweep_lines(row["sweep"], width)
        elif row and row["job"]:
            lines = drawing.log_lines(feed.latest or [], width) if feed else []
            if feed and (trouble := _trouble(feed)):
                lines += paragraph(trouble, RED, width)
            elif not lines and (feed is None or feed.latest is not None):
                lines = paragraph(_why_no_log(row["job"]) or "no output", GREY, width)
            lines += drawing.remark_lines(row["job"], width)
        else:
            lines = paragraph("Enter lists more" if self.chosen else "no job is chosen", GREY, width)
        pane.entitle(title(name))
        pane.follow(lines)
        self._drawn_log = feed

    def _draw_notice(self) -> None:
        notice = self._said if time.monotonic() < self._said_until else Text()
        if _trouble(feed := self._queue_feed):
            who = {"": "daemon", "ssh:": "host"}.get(self._environ.get("GPUCE_SERVER", "")[:4], "service")
            said = f"{_silence(feed)} from the {who}, so this is out of date" + f": {feed.error}" * bool(
                feed.error
            )
            notice = Text.assemble(*cell(said, f"bold {RED}"))
        if notice != self.notice:
            self.notice, self._notice_line.display = notice, bool(notice)
            self._notice_line.update(notice)


def _affected(row: ListingRow, verb: str) -> dict[str, int]:
    """Its jobs that the verb applies to, by state."""
    counts = row["sweep"]["counts"] if row["sweep"] else {row["job"]["state"]: 1} if row["job"] else {}
    return {state: count for state, count in counts.items() if count and state in VERBS[verb]}


def _why_no_log(job: JobView) -> str:
    if not job["attempts"]:
        return "it has not started"
    if job["cwd"] is None and not job["name"]:
        return "only its owner can see its log"
    if job["stdout_path"] is None and job["stderr_path"] is None:
        return "it writes to the terminal of `gpuce run`, so it has no log"
    return ""


def _silence(feed: Feed[Any]) -> str:
    return f"no answer since {time.strftime('%H:%M:%S', time.localtime(feed.answered_at))}"


def _trouble(feed: Feed[Any]) -> str:
    return str(feed.error) or repr(feed.error) if feed.error else _silence(feed) if feed.is_late else ""
