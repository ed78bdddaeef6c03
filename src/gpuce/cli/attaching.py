"""Our streams, terminal and signals, joined to a command beside a job."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from gpuce.cli.ownstreams import GLANCE_SECONDS, own_wiring, raw, read_input, screen_size
from gpuce.cli.visiting import Stay
from gpuce.connections.streams import write_all
from gpuce.model.errors import GpuceError
from gpuce.model.visits import FromVisit
from gpuce.system.signals import HeldSignals
from gpuce.system.strands import PIECE

# They tell a program what its terminal can do.
_OF_A_TERMINAL = "TERM", "COLORTERM"


class Attachment:
    def __init__(self, stay: Stay, words: list[str]) -> None:
        wiring = own_wiring()
        self._stay, self._size = stay, wiring["size"]
        self._has_keys = 0 in wiring["on_terminal"]
        self._strands = [stay.braid.strand(number) for number in range(3)]
        self._ending: SimpleQueue[FromVisit | GpuceError] = SimpleQueue()
        told = [name for name in _OF_A_TERMINAL if self._has_keys and name in os.environ]
        stay.say(
            {
                "run": {
                    "words": words,
                    "on_terminal": wiring["on_terminal"] if self._has_keys else [],
                    "size": self._size,
                    "variables": {name: os.environ[name] for name in told},
                    "joined": wiring["joined"],
                }
            }
        )

    def until_the_end(self, signals: HeldSignals) -> FromVisit:
        """The last word from the node, once all the output has come. It is empty if there was none."""
        with raw(0, self._has_keys):
            reading = partial(read_input, PIECE)
            threading.Thread(target=self._strands[0].send_from, args=[reading], daemon=True).start()
            threading.Thread(target=self._listen, daemon=True).start()
            while True:
                while number := signals.take():
                    # A shell on a terminal would ignore SIGTERM, and keep us here.
                    if self._has_keys and number in (signal.SIGTERM, signal.SIGHUP):
                        return {"status": 128 + number}
                    self._stay.say({"signal": signal.Signals(number).name})
                if self._has_keys and (size := screen_size()) != self._size:
                    self._size = size
                    self._stay.say({"size": size})
                with suppress(Empty):
                    if isinstance(ending := self._ending.get(timeout=GLANCE_SECONDS), GpuceError):
                        raise ending
                    return ending

    def _listen(self) -> None:
        writers = [
            threading.Thread(target=strand.deliver_to, args=[partial(_write, descriptor)], daemon=True)
            for descriptor, strand in enumerate(self._strands[1:], 1)
        ]
        for writer in writers:
            writer.start()
        ending: FromVisit | GpuceError
        try:
            ending = self._last_word()
        except GpuceError as error:
            ending = error
        for strand in self._strands:
            strand.cut()
        for writer in writers:
            writer.join()
        self._ending.put(ending)

    def _last_word(self) -> FromVisit:
        """After `over`, the command may still have something to say about being hung up on."""
        last: FromVisit = {}
        for message in self._stay.messages():
            if "status" in (last := last | message):
                break
        return last


def _write(descriptor: int, data: bytes) -> bool:
    """If nothing reads it, the command meets a broken pipe there, as it would here."""
    with suppress(OSError):
        write_all(descriptor, data)
        return True
    return False
