"""A local shepherd's connection to its daemon. It mends itself, and starts a daemon if the last one died."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import cast

from gpuce.connections import starting
from gpuce.connections.channel import Channel
from gpuce.home import Home
from gpuce.model.attempt import AttachMessage, FromShepherd, ToShepherd
from gpuce.model.errors import GpuceError
from gpuce.shepherd.background import Background

_PROBE_SECONDS = 0.5


class Link:
    RETRY_SECONDS = 0.1

    def __init__(self, channel: Channel | None) -> None:
        self.home = Home()
        self.channel = channel
        # What to tell a new daemon. Without it, none is looked for.
        self.greeting: AttachMessage | None = None
        # Whether to start a daemon even if the last one was stopped on purpose.
        self.insists = False
        # Descriptors that came with the messages.
        self.descriptors: list[int] = []
        self._probe = Background()
        self._revive_at = 0.0
        self._patience = 0.25

    def send(self, message: FromShepherd) -> bool:
        try:
            if self.channel is not None:
                self.channel.send(dict(message))
        except OSError:
            # What it sent before it went is still there for `receive`.
            return False
        return self.channel is not None

    def receive(self) -> list[ToShepherd]:
        assert self.channel is not None
        try:
            messages = self.channel.read()
        except OSError:
            self.close()
            # Every shepherd notices at once. Spread out, so that one starts a daemon and the rest find it.
            self._revive_at = time.monotonic() + self._patience * (os.getpid() % 8) / 4
            return []
        self._patience = 0.25
        self.descriptors += self.channel.descriptors
        self.channel.descriptors.clear()
        return cast("list[ToShepherd]", messages)

    def close(self) -> None:
        if self.channel is not None:
            self.channel.close()
            self.channel = None

    def mended(self) -> Channel | None:
        if self.channel is None and self.greeting is not None and self._folder_answers():
            try:
                self.channel = starting.connect(self.home) or self._revive()
            except (GpuceError, OSError):
                return None
            if self.channel is not None:
                self.send(self.greeting)
        return self.channel

    @property
    def deserted(self) -> bool:
        """No daemon is to be expected: the last was stopped on purpose, or its store is gone."""
        if self.channel is not None:
            return False
        with suppress(GpuceError):
            starting.locate(self.home)
        return not all(map(os.path.exists, (self.home.socket, self.home.store)))

    def _folder_answers(self) -> bool:
        """Looking for a daemon would otherwise hold up the supervisor for as long as the file server stalls."""
        folder = os.path.dirname(self.home.store)
        asked = self._probe.start(lambda: os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)))
        return asked and self._probe.wait(_PROBE_SECONDS)

    def _revive(self) -> Channel | None:
        if self.home.system or (self.deserted and not self.insists) or time.monotonic() < self._revive_at:
            return None
        self._patience = min(self._patience * 2, 30)
        self._revive_at = time.monotonic() + self._patience
        starting.start_daemon(self.home, os.environ)
        return starting.connect(self.home)
