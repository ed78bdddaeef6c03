"""`gpuce top` under Textual's pilot."""

import asyncio
import contextlib
import os
import time

from textual.geometry import Region

from gpuce.cli.top.app import TopApp


class Watcher:
    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    def text(self, pane):
        """What is in sight of it, with its title."""
        widget = getattr(self.app, f"{pane}_pane")
        return "\n".join(strip.text for strip in widget.render_lines(Region(0, 0, *widget.outer_size)))

    @property
    def marked(self):
        return next((line for line in self.text("queue").splitlines() if line.startswith(">")), "")

    async def until(self, probe):
        """The timeout only ends a hopeless test."""
        deadline = time.monotonic() + 90
        while not probe():
            assert time.monotonic() < deadline, "\n".join(
                [*map(self.text, ["cards", "queue", "log"]), self.app.notice.plain]
            )
            await asyncio.sleep(0.05)

    async def sees(self, pane, *texts):
        await self.until(lambda: all(text in self.text(pane) for text in texts))

    async def is_told(self, text):
        await self.until(lambda: text in self.app.notice.plain)

    async def choose(self, key):
        """In one move, since the pilot takes long over each key."""
        await self.until(lambda: self.app.state and key in [line.key for line in self.app.state.lines])
        keys = [line.key for line in self.app.state.lines]
        self.app.action_move(keys.index(key) - keys.index(self.app.chosen.key))
        assert self.app.chosen.key == key


@contextlib.asynccontextmanager
async def watching(environ, size=(80, 24), **options):
    outer = {name: value for name, value in os.environ.items() if not name.startswith(("GPUCE_", "CUDA_"))}
    async with TopApp(outer | environ, **options).run_test(size=size) as pilot:
        yield Watcher(pilot)
