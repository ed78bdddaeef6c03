import os
import shlex
import signal
import sys

import pytest

from gpuce.cli import command_names
from gpuce.cli.completing import lookups
from gpuce.cli.completing.line import complete
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.keyboard import at_keyboard
from tests.support.service import serving

HOSTILE = "$(touch ran)`touch ran`(touch ran) \x1b]0;x\x07\n9\t%F{red}"


def offered(line):
    return list(complete(line.split(" ")).words)


@pytest.fixture
def here(gpuce, monkeypatch):
    """Completion in this process asks that driver's queue, however slow the machine is."""
    for name, value in gpuce.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(lookups, "PATIENCE_SECONDS", 90)
    return gpuce


def fill(gpuce):
    """Job 1 has failed, sweep:2 has a success and a failure, and 4 waits."""
    gpuce.submit("--name", HOSTILE, "--", "false")
    gpuce.sweep("--name", "tuning", "--param", "n=0,1", "--", "sh", "-c", "exit {n}")
    gpuce("wait", "1-3", status=1)
    gpuce("drain", "local")
    gpuce.submit("--name", "later", "--", "true")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("su", ["submit", "suspend"]),
        ("help canc", ["cancel"]),
        ("--pre", ["--pretend"]),
        ("--pretend 2 can", ["cancel"]),
        ("--server ", []),
        ("nonsense ", []),
        ("submit --gpu-v", ["--gpu-vendor"]),
        ("submit -g 2 --share --gpu-v", ["--gpu-vendor"]),
        ("submit --after 1 2 --gpu-v", ["--gpu-vendor"]),
        ("submit job.toml --gpu-v", ["--gpu-vendor"]),
        ("submit --runtime ", ["podman", "docker", "apptainer"]),
        ("run --gpu-vendor=a", ["--gpu-vendor=amd"]),
        ("submit --resume-on timeout,", ["timeout,preempted", "timeout,node_failure"]),
        ("submit --gpus ", []),
        ("ls --state f", ["failed"]),
        ("update --unset gpu-me", ["gpu-mem"]),
        ("update --cw", []),
        ("daemon st", ["status", "stop"]),
        ("daemon stop ", []),
        ("gpus --watch --j", ["--json"]),
        ("usage i", ["import"]),
        ("usage import --gpus-per ", ["job", "slot"]),
        ("completion ", ["bash", "zsh", "fish"]),
    ],
)
def test_commands_options_and_choices(line, words):
    assert offered(line) == words


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("submit ", "files"),
        ("submit -g 1 pyt", "programs"),
        ("run -- pyt", "programs"),
        ("submit python train.py --gpu", "files"),
        ("submit -- python --on ", "files"),
        ("submit --env-file ", "files"),
        ("submit --cwd=", "folders"),
    ],
)
def test_the_program_and_its_arguments_are_left_to_the_shell(line, kind):
    assert complete(line.split(" ")) == (kind, {})


def test_every_command_offers_its_options_and_does_nothing(here):
    for name in command_names():
        assert "--help" in offered(f"{name} --")
    assert not here.home.exists()


def test_ids_suit_the_command(here):
    fill(here)
    assert set(offered("retry ")) == {"1", "sweep:2", "3"}
    assert set(offered("retry 1 ")) == {"sweep:2", "3"}
    assert offered("cancel ") == offered("hold ") == ["4"]
    assert offered("release ") == offered("token revoke ") == []
    assert set(offered("show ")) == {"1", "2", "3", "4"}
    assert offered("why sw") == offered("submit --after-each ") == ["sweep:2"]
    assert offered("submit --after=1,4") == ["--after=1,4"]
    assert set(offered("ls --name ")) == {"tuning", "later"}
    assert complete(["retry", "3"]).words == {"3": "failed: tuning n=1"}

    here.sweep("--param", "n=1..2000", "--", "true", "{n}")
    assert offered("cancel 199") == ["199", *map(str, range(1990, 2000))]


def test_no_daemon_is_started(here):
    assert offered("logs ") == [] and not here.home.exists()
    fill(here)
    here("daemon", "stop")
    assert offered("cancel ") == ["4"]
    assert here.daemon_pid() is None


def test_a_daemon_that_does_not_answer_is_given_up(gpuce):
    gpuce.submit("--", "true")
    os.kill(pid := gpuce.daemon_pid(), signal.SIGSTOP)
    try:
        assert gpuce("completion", "--", "show", "").stdout == "words\n"
    finally:
        os.kill(pid, signal.SIGCONT)


def test_targets_are_those_of_the_settings_and_those_that_need_none(here):
    here.configure('[targets.big]\nkind = "slurm"\n')
    assert offered("submit --on ")[:3] == ["local", "big", "slurm"]
    here.configure("not settings")
    assert offered("gpus --on sl") == ["slurm"]
    assert not here.home.exists()


def test_a_service_that_the_line_names_is_asked(here, monkeypatch):
    here.finish(here.submit("--", "false"))
    monkeypatch.setenv("BEARER_TOKEN", here("token", "create").stdout.strip())
    with serving(here) as url:
        monkeypatch.setenv("GPUCE_HOME", str(here.folder / "elsewhere"))
        assert offered(f"--server {url} retry ") == ["1"]
        assert offered(f"--server={url} submit --on ") == ["local"]
    assert offered(f"--server {url} retry ") == []


SHELLS = {
    "bash": (["bash", "--norc"], 'eval "$(gpuce completion bash)"'),
    "zsh": (["zsh", "-f"], 'eval "$(gpuce completion zsh)"'),
    "zsh-from-fpath": (
        ["zsh", "-f"],
        "gpuce completion zsh >_gpuce; fpath+=$PWD; autoload compinit; compinit -u",
    ),
    "fish": (["fish", "--no-config"], "set fish_autosuggestion_enabled 0; gpuce completion fish | source"),
}
# It notes the command line that the shell would have run.
NOTING_GPUCE = """\
#!/bin/sh
[ "$1" = completion ] || { echo "$*" >>typed; exit; }
exec %s -c 'from gpuce.cli import main; from gpuce.cli.completing import lookups
lookups.PATIENCE_SECONDS = 90; main()' "$@"
"""


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_in_the_real_shell(gpuce, shell):
    program, setup = SHELLS[shell]
    needs.programs(program[0])
    fill(gpuce)
    (gpuce.folder / "bin").mkdir()
    (gpuce.folder / "results").mkdir()
    gpuce.write("bin/gpuce", NOTING_GPUCE % shlex.quote(sys.executable), 0o755)
    gpuce.write("my train.py", "")
    typed = gpuce.write("typed", "")
    cases = {
        "canc\t\t": "cancel 4",
        "why sw\t": "why sweep:2",
        "why sweep:\t--js\t": "why sweep:2 --json",
        "ls --state=fa\t": "ls --state=failed",
        "submit --after=sweep:\t--name 'a b' --on slu\t": "submit --after=sweep:2 --name a b --on slurm",
        "submit --cwd=res\tx": "submit --cwd=results/x",
        "submit gpuc\tmy\t": "submit gpuce my train.py",
    }
    environ = {"PATH": f"{gpuce.folder}/bin:/usr/bin:/bin", "HOME": str(gpuce.folder)}
    with at_keyboard(gpuce, *program, env=environ, size=(200, 24)) as keyboard:

        def lines_after(keys):
            count = len(typed.read_text().splitlines())
            keyboard.type(keys)
            eventually(lambda: keyboard.shown() and len(typed.read_text().splitlines()) > count, repr(keys))
            return typed.read_text().splitlines()[-1]

        lines_after(f"{setup}; gpuce ready\r")
        assert {keys: lines_after(f"gpuce {keys}\r") for keys in cases} == cases
        keyboard.type("gpuce retry \t\t")
        keyboard.expect(r"$(touch ran)`touch ran`(touch ran) \x1b]0;x\x07\n9\t%F{red}")
        assert b"\x1b]0;x" not in keyboard.written and not (gpuce.folder / "ran").exists()
