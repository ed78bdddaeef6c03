"""A program on a pseudo-terminal of its own, at which a test types."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import termios

from gpuce.testing.driver import eventually

_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[(][0B]|[=>])")


class Keyboard:
    def __init__(self, terminal, process):
        self.terminal, self.process, self.written = terminal, process, b""

    def type(self, keys):
        os.write(self.terminal, keys.encode())

    def shown(self):
        """All that it has written so far, without the escape codes."""
        with contextlib.suppress(OSError):  # The program has gone.
            while select.select([self.terminal], [], [], 0)[0]:
                self.written += os.read(self.terminal, 1 << 16)
        return _ESCAPE.sub("", self.written.decode(errors="replace"))

    def expect(self, text):
        try:
            eventually(lambda: text in self.shown(), repr(text))
        except AssertionError:
            print(self.shown()[-3000:])
            raise

    def resize(self, columns, rows):
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def status(self):
        # In this order, so that its last words are read too.
        eventually(lambda: (self.process.poll(), self.shown())[0] is not None, "the program to end")
        return self.process.returncode


@contextlib.contextmanager
def at_keyboard(driver, *words, env=None, size=(80, 24)):
    ours, theirs = pty.openpty()
    keyboard = Keyboard(ours, None)
    keyboard.resize(*size)
    keyboard.process = driver.spawn(
        *("env", "-u", "COLUMNS", "-u", "LINES", *words),
        env={"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", **(env or {})},
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(theirs)
    try:
        yield keyboard
    finally:
        keyboard.process.kill()
        keyboard.process.wait()
        os.close(ours)
