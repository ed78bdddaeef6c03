"""What a person does with `run` on a target that gives a job its input."""

import os
import re
import termios

from tests.support.keyboard import at_keyboard

IDLE = "echo ready; exec sleep 900"


def typed(gpuce, *words, **options):
    return at_keyboard(gpuce, "env", "--default-signal", *gpuce.program, "run", *words, **options)


def use_a_shell(gpuce, *options):
    with typed(gpuce, *options, "--env", "PS1=[$?]>", "--", "bash", "--norc", "+o", "history") as keyboard:
        keyboard.expect("[0]>")
        keyboard.type("echo job $GPUCE_JOB_ID on $TERM $(stty size)\r")
        keyboard.expect("job 1 on xterm-256color 24 80\r\n")
        keyboard.resize(100, 30)
        keyboard.type('until [ "$(stty size)" = "30 100" ]; do sleep 0.1; done; echo re""sized\r')
        keyboard.expect("resized")
        keyboard.type("""sh -c 'echo "a""sleep"; exec sleep 900'\r""")
        keyboard.expect("asleep")
        keyboard.type("\x03")
        keyboard.expect("[130]>")
        keyboard.type("exit 7\r")
        assert keyboard.status() == 7
        assert keyboard.shown().count("job 1 on xterm") == 1
        assert termios.tcgetattr(keyboard.terminal)[3] & termios.ICANON
    assert gpuce.finish(1)["exit_code"] == 7
    assert b"job 1 on xterm-256color 24 80\n" in (gpuce.folder / gpuce.show(1)["stdout_path"]).read_bytes()


def pipe_through(gpuce, *options):
    gpuce.write("in", data := os.urandom(1 << 20))
    script = "test -t 0 || echo apart >&2; cat; exit 3"
    piped = "sh", "-c", 'cat in | "$@" > got', "sh", *gpuce.program
    done = gpuce.execute(*piped, "run", *options, "--", "sh", "-c", script, status=3)
    assert (gpuce.folder / "got").read_bytes() == data
    assert re.sub("(gpuce: |  ).*\n", "", done.stderr) == "apart\n"
