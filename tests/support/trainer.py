"""A program that, like PyTorch's, can save only while its worker lives. It notes its course in `course`."""

import os
import signal
import sys
import time


def note(word):
    with open("course", "a") as file:
        print(word, file=file)


def save(number, frame):
    time.sleep(0.5)
    print("saving", flush=True)
    note(f"saved on {signal.Signals(number).name}" if os.waitpid(worker, os.WNOHANG) == (0, 0) else "crashed")
    if number == signal.SIGTERM:
        sys.exit()


if not (worker := os.fork()):
    time.sleep(900)
    sys.exit()
for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], save)
note("up")
time.sleep(900)
