"""The parts of `top`'s screen. They take `Text`, never markup, and repaint only the lines that have changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.screen import ModalScreen
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widgets import Static


class LinesPane(ScrollView):
    """Textual's own table and log lay out all their rows at each change, which is too much for every second."""

    class Resized(Message):
        pass

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.lines: Sequence[Text] = []
        self.heading = Text()

    @property
    def columns(self) -> int:
        """One is the scroll bar's."""
        return max(self.size.width - 1, 10)

    def entitle(self, heading: Text) -> None:
        if heading != self.heading:
            self.heading = heading
            self.border_title = heading

    def show(self, lines: Sequence[Text]) -> None:
        before, self.lines = self.lines, lines
        if len(before) != len(lines):
            self.make_room(len(lines))
            return
        for y in range(self.size.height):
            index = y + self.scroll_offset.y
            if before[index : index + 1] != lines[index : index + 1]:
                self.refresh(Region(0, y, self.size.width, 1))

    def make_room(self, lines: int) -> None:
        self.virtual_size = Size(0, lines)
        self.refresh(layout=True)

    def jump_to(self, top: int) -> None:
        self.scroll_to(y=top, animate=False, force=True, immediate=True)
        # Textual does not move a scroll bar that is only about to appear.
        self.vertical_scrollbar.position = self.scroll_offset.y

    def render_lines(self, crop: Region) -> list[Strip]:
        self._line_style = self.rich_style  # It takes long to work out.
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        index, style = y + self.scroll_offset.y, self._line_style
        line = self.lines[index] if index < len(self.lines) else Text()
        return Strip(line.render(self.app.console)).apply_style(style).crop_extend(0, self.size.width, style)

    def on_resize(self) -> None:
        self.post_message(self.Resized())


class QueuePane(LinesPane):
    """Its first line is the header, which stays where it is."""

    class Clicked(Message):
        def __init__(self, place: int) -> None:
            super().__init__()
            self.place = place

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "app.move(-1)", show=False),
        Binding("down,j", "app.move(1)", show=False),
        Binding("pageup", "app.move_page(-1)", show=False),
        Binding("pagedown", "app.move_page(1)", show=False),
        Binding("home", "app.move(-1000000)", show=False),
        Binding("end", "app.move(1000000)", show=False),
        Binding("right", "app.unfold(True)", show=False),
        Binding("left", "app.unfold(False)", show=False),
    ]

    def make_room(self, lines: int) -> None:
        # The log gets what a short queue does not need.
        self.styles.max_height = lines + 2
        super().make_room(lines)

    def render_line(self, y: int) -> Strip:
        return super().render_line(y or -self.scroll_offset.y)

    def reveal(self, place: int) -> None:
        top = min(max(self.scroll_offset.y, place + 2 - self.size.height), place)
        self.jump_to(top)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.y:
            self.post_message(self.Clicked(offset.y + self.scroll_offset.y - 1))


class LogPane(LinesPane):
    """It follows the end, and stands still while it is scrolled back."""

    _left_the_end = False

    @property
    def following(self) -> bool:
        return not self._left_the_end or self.scroll_y >= self.max_scroll_y

    def make_room(self, lines: int) -> None:
        """Without laying out the screen again, which would be the larger part of `top`'s work."""
        self.set_reactive(LogPane.virtual_size, Size(0, lines))
        self.refresh()

    def scroll_to(self, x: float | None = None, y: float | None = None, **how: Any) -> None:
        """At once. Textual's keys scroll a moment later, by when new lines may have taken it to the end instead."""
        how.update(animate=False, immediate=True)
        super().scroll_to(x, y, **how)

    def follow(self, lines: Sequence[Text]) -> None:
        self.show(lines)
        self.jump_to(self.max_scroll_y)
        self._left_the_end = False

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._left_the_end = new_value < self.max_scroll_y


class Confirmation(ModalScreen[bool]):
    """Enter is no answer, since it also opens a sweep."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y,Y", "dismiss(True)"),
        Binding("n,N,escape,q", "dismiss(False)"),
    ]

    def __init__(self, question: Text) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        yield Static(Text.assemble(self.question, "\n\n", ("y", "bold"), " yes   ", ("n", "bold"), " no"))
