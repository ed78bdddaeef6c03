"""The shepherd's end of `run`'s input, with a caller that falls silent or repeats itself."""

import json
import os
import threading
from contextlib import closing, contextmanager

import pytest

from gpuce.model import runinput
from gpuce.shepherd.switchboard import Switchboard
from gpuce.system import door, frames
from gpuce.testing.driver import eventually


def call(name, *said, terminal=False, typed=False, caller="first"):
    greeting = {"terminal": terminal, "errors_too": True, "size": [24, 80], "taken": 0, "caller": caller}
    greeting["typed"] = typed or terminal
    connection = door.knock(name)
    connection.sendall(frames.pack(runinput.HELLO, 0, json.dumps(greeting).encode()) + b"".join(said))
    return connection


def first_frame(connection):
    unpacker = frames.Unpacker()
    return eventually(lambda: next(unpacker.feed(connection.recv(100)), None))


@contextmanager
def switchboard(folder, patience, *said, is_needed=False, **greeting):
    """Its first caller is there before it starts to count."""
    listener = door.listen(name := os.urandom(8).hex())
    with open(folder / "log", "ab") as log:
        connection, woken = call(name, *said, **greeting), threading.Event()
        with (
            closing(Switchboard(listener, log.fileno(), patience, is_needed, woken.set)) as board,
            connection,
        ):
            woken.wait()
            yield board, connection, name


@pytest.mark.parametrize("terminal", [True, False])
def test_a_caller_that_falls_silent_is_lost_and_that_is_not_the_end_of_the_input(folder, terminal):
    piece = frames.pack(runinput.INPUT, 0, b"half\n")
    with switchboard(folder, 0.1, piece, terminal=terminal, is_needed=terminal) as (board, _, _):
        eventually(lambda: board.lost)
        assert board.is_relied_on and os.read(board.programs_end, 100) == b"half\n"
        os.set_blocking(board.programs_end, False)
        with pytest.raises(BlockingIOError):
            os.read(board.programs_end, 100)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_job_that_was_only_offered_a_keyboard_reads_the_end_of_it_as_often_as_it_asks(folder, terminal):
    piece = frames.pack(runinput.INPUT, 0, b"stray\n" + b"half a li" * terminal)
    with switchboard(folder, 0.1, piece, terminal=terminal, typed=True) as (board, _, name):
        assert [os.read(board.programs_end, 100) for _ in range(3)] == [b"stray\n", b"", b""]
        assert not board.is_relied_on
        with call(name, terminal=terminal, typed=True) as late:
            assert first_frame(late)[0] == runinput.OVER


def test_a_piece_that_is_sent_again_is_given_once_and_another_run_gives_none(folder):
    piece = frames.pack(runinput.INPUT, 0, b"once")
    with switchboard(folder, 900, piece) as (board, connection, name):
        assert first_frame(connection) == (runinput.TAKEN, 4, b"")
        with call(name, frames.pack(runinput.INPUT, 4, b"stray"), caller="second") as stranger:
            assert first_frame(stranger)[0] == runinput.OVER
        with call(name, piece) as again:
            assert first_frame(again) == (runinput.TAKEN, 4, b"")
            again.sendall(frames.pack(runinput.INPUT, 4))
            assert first_frame(again)[0] == runinput.OVER
        assert [os.read(board.programs_end, 100) for _ in range(2)] == [b"once", b""]


def test_the_log_has_the_programs_own_line_ends_even_with_nobody_listening(folder):
    written = b"a line\n10%\r20%\r\n" * 20_000
    with switchboard(folder, 900, terminal=True) as (board, connection, _):
        connection.close()
        with open(board.programs_end, "wb", closefd=False) as terminal:
            terminal.write(written)
    assert (folder / "log").read_bytes() == written
