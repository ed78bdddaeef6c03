"""Who gets which signal, and what counts as work left running, on trees that are written out."""

from signal import SIGINT, SIGTERM, SIGUSR1, Signals

import pytest

from gpuce.shepherd import leftovers, recipients
from gpuce.system.snapshot import Process, Snapshot, list_names

EVERY = frozenset(range(1, 32))


def tree(text):
    """Each line is a process, indented under its parent: its command, `:`, and the signals that it catches."""
    processes, parents = [], {}
    for pid, line in enumerate(text.strip("\n").rstrip().splitlines(), 100):
        depth = len(line) - len(line.lstrip())
        command, _, names = line.partition(":")
        caught = EVERY if "all" in names else frozenset(Signals[f"SIG{name}"] for name in names.split())
        parents[depth] = pid
        processes.append(Process(pid, parents.get(depth - 2, 1), tuple(command.split()), caught))
    return Snapshot(processes)


def names(processes):
    return [process.name for process in processes]


WRAPPED = """
    /bin/bash ./run.sh : INT {shell}
      python -u train.py : INT {trainer}
        python worker.py : TERM {trainer}
      tee log
"""
TORCHRUN = """
    bash run.sh
      {launcher} train.py : TERM INT USR1
        python rank0.py : TERM USR1
          python worker.py : TERM USR1
        python rank1.py : TERM USR1
"""


@pytest.mark.parametrize(
    ("shell", "trainer", "number", "expected"),
    [
        ("", "USR1", SIGUSR1, ["python train.py"]),
        ("USR1", "USR1", SIGUSR1, ["bash run.sh"]),
        ("all", "USR1", SIGUSR1, ["python train.py"]),
        ("all", "", SIGUSR1, ["bash run.sh"]),
        ("", "", SIGUSR1, []),
        ("", "", SIGINT, ["python train.py"]),
    ],
)
def test_a_warning_goes_to_the_topmost_process_that_really_catches_it(shell, trainer, number, expected):
    assert names(recipients.to_warn(tree(WRAPPED.format(shell=shell, trainer=trainer)), number)) == expected


@pytest.mark.parametrize("shell", ["", "TERM"])
def test_a_stop_begins_with_the_trainer_and_its_wrapper_and_spares_workers_and_pipes(shell):
    first = recipients.first_to_stop(tree(WRAPPED.format(shell=shell, trainer="TERM")))
    assert (names(first.savers), names(first.wrappers)) == (["python train.py"], ["bash run.sh"])


@pytest.mark.parametrize(
    ("outer", "inner", "ended", "paused"),
    [
        ("sh a", "bash b : all", ["sh a"], ["bash b"]),
        ("uv run : TERM USR1", "bash b", [], ["bash b"]),
        ("make : TERM USR1", "sh b", [], ["make", "sh b"]),
        ("uv run : TERM USR1", "python b", ["python b"], []),
    ],
)
def test_a_wrapper_whose_end_would_harm_the_trainer_is_paused(outer, inner, ended, paused):
    snapshot = tree(f"{outer}\n  {inner}\n    python train.py : TERM USR1")
    assert list(map(names, recipients.first_to_stop(snapshot))) == [["python train.py"], ended, paused]
    assert names(recipients.to_warn(snapshot, SIGUSR1)) == ["python train.py"]


def test_a_trainer_without_a_handler_is_stopped_with_its_workers():
    first = recipients.first_to_stop(tree(WRAPPED.format(shell="", trainer="")))
    assert names(first.wrappers + first.savers) == ["bash run.sh", "python train.py", "python worker.py"]


def test_where_only_shells_and_launchers_catch_sigterm_nobody_waits():
    assert recipients.first_to_stop(tree("bash a : TERM\n  torchrun b : TERM\n    python b")) == ([], [], [])


@pytest.mark.parametrize(
    "launcher",
    [
        "/env/bin/python3.11 /env/bin/torchrun --nproc-per-node 2",
        "python -X utf8 -um torch.distributed.run",
        "python /env/bin/accelerate launch",
        "timeout 1h python",
        "uv run torchrun",
        "micromamba run -n env",
    ],
)
def test_a_launcher_is_passed_over_for_its_ranks(launcher):
    snapshot, ranks = tree(TORCHRUN.format(launcher=launcher)), ["python rank0.py", "python rank1.py"]
    first = recipients.first_to_stop(snapshot)
    assert (names(first.savers), names(first.wrappers)) == (ranks, ["bash run.sh"])
    assert names(recipients.to_warn(snapshot, SIGUSR1)) == ranks


def test_a_program_that_only_names_a_launcher_is_not_one():
    snapshot = tree(TORCHRUN.format(launcher="python driver.py --with torchrun"))
    assert names(recipients.first_to_stop(snapshot).savers) == ["python driver.py"]


@pytest.mark.parametrize(("blocked", "gets_it"), [({SIGUSR1, SIGTERM}, True), (EVERY, False)])
def test_blocking_a_signal_is_waiting_for_it_unless_all_are_blocked(blocked, gets_it):
    snapshot = Snapshot([Process(2, 1, ("solver",), blocked=frozenset(blocked))])
    assert bool(recipients.to_warn(snapshot, SIGUSR1)) == gets_it


def test_the_rest_are_stopped_but_not_what_a_trap_has_started():
    snapshot = tree("bash run.sh\n  tee\n  cp\n  bash loop.sh\n    sleep\nworker")
    rest = recipients.last_to_stop(snapshot, signalled={100}, earlier={100, 101, 103})
    assert names(rest) == ["tee", "bash loop.sh", "sleep", "worker"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/python3 -W ignore /work/train.py --token s3cret", "python3 train.py"),
        ("python -c s3cret", "python"),
        ("bash -euo pipefail run.sh", "bash run.sh"),
        ("-bash -ec s3cret", "bash"),
        ("perl -e s3cret", "perl"),
        ("curl s3cret", "curl"),
    ],
)
def test_a_name_leaves_out_the_arguments(command, name):
    assert list_names(tree(command)) == name
    assert list_names(tree(f"{command}\n{command}")) == f"{name} (2 processes)"


def test_work_is_what_was_started_last_by_no_helper_and_is_no_daemon():
    def process(pid, name, born, parent=1, session=7):
        return Process(pid, parent, (name,), session=session, born=born)

    snapshot = Snapshot(
        [
            process(2, "server", 98.9),
            process(3, "its-worker", 99.9, parent=2),
            process(4, "trainer", 99.1),
            process(5, "started-after-the-exit", 101, parent=4),
            process(9, "sleep", 99.9),
            process(6, "ssh", 99.9, session=6),
            process(8, "detached-trainer", 99.9, session=8),
        ]
    )
    young = leftovers.started_last(snapshot, exited=100, sleeps={("sleep",)})
    work = leftovers.abandoned_work(young, session=7, on_cards=lambda: {2, 8})
    assert names(work) == ["trainer", "started-after-the-exit", "detached-trainer"]
