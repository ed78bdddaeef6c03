"""A server for a job to run, and `gpuce attach` and `gpuce forward` as a test holds them."""

import contextlib
import json
import socket
import sys

from tests.support.jobs import gated
from tests.support.keyboard import at_keyboard

# Echoes on the job's port, and greets with the attempt's number. It starts once the file $1 exists, if one is named.
ECHO = """
import os, socket, sys, threading, time
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
def echo(client):
    with client:
        client.sendall(os.environ["GPUCE_ATTEMPT"].encode())
        while data := client.recv(1 << 16):
            if data == b"fail":
                os._exit(1)
            client.sendall(data)
server = socket.create_server(("127.0.0.1", int(os.environ["GPUCE_PORT"])), backlog=512)
while True:
    threading.Thread(target=echo, args=[server.accept()[0]], daemon=True).start()
"""
# Prints what the port $1 answers to "hello", for a client that has to be another user or on another machine.
CLIENT = """
import contextlib, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server, contextlib.suppress(OSError):
    server.sendall(b"hello")
    server.shutdown(socket.SHUT_WR)
    print(server.makefile().read(), end="")
"""


def echoing(*gate):
    return "--", sys.executable, "-IS", "-c", ECHO, *gate


def waiting_job(driver, *words):
    """It starts once the file `turn` exists."""
    return driver.submit("--after", driver.submit(*gated(gate="turn")), *words)


def answer_for(driver, port):
    return driver.execute(sys.executable, "-IS", "-c", CLIENT, port).stdout


def greeted(port, attempt=1):
    connection = socket.create_connection(("127.0.0.1", port), timeout=90)
    assert connection.recv(1) == b"%d" % attempt
    return connection


@contextlib.contextmanager
def started(driver, *words):
    with driver.start(*words) as process:
        try:
            yield process
        finally:
            process.kill()


def says(process, words):
    """Reads its standard error up to these words. On a slow machine, a delay may be mentioned first."""
    return any(words in line for line in process.stderr)


def address_of(forward):
    line = forward.stdout.readline()
    assert line, forward.stderr.read()
    return json.loads(line)


def use_a_shell(driver, *words, first=""):
    """What any attached shell must do. It runs the command that has these words."""
    with at_keyboard(driver, *driver.program, *words, size=(100, 30)) as keyboard:
        keyboard.type(f"{first}echo $TERM $(stty size)\n")
        keyboard.expect("xterm-256color 30 100")
        keyboard.resize(120, 40)
        keyboard.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo re''sized\n")
        keyboard.expect("resized")
        keyboard.type("sh -c 'echo sleep\"\"ing; exec sleep 900'\n")
        keyboard.expect("sleeping")
        keyboard.type("\x03")
        keyboard.expect("^C")
        keyboard.type("echo status $?; exit 7\n")
        keyboard.expect("status 130")
        assert keyboard.status() == 7
