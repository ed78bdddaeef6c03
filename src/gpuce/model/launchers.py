"""Finding the script behind an interpreter or a launcher. A wrong guess at that only misnames a job."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class _Launcher(NamedTuple):
    """Its options come first, and then the script or another command. The fields hold words between spaces."""

    # It launches only after one of these, as in `uv run`.
    verbs: str = ""
    # Either the options that take a value, or else those that take none.
    valued: str | None = None
    switches: str = ""
    two_valued: str = ""
    # After these comes the program's text, so there is no script.
    inline: str = ""
    # How many other words come before the command, such as a time limit or an image.
    operands: int = 0


_PYTHON = _Launcher(valued="-W -X --check-hash-based-pycs", inline="-c")
_SHELL = _Launcher(valued="-o +o -O +O --rcfile --init-file", inline="-c -s")
_TORCH = _Launcher(switches="-m --module --standalone --no-python --no_python --use-env --use_env --run-path")
_ACCELERATE = _Launcher(
    switches="-m --module -q --quiet --cpu --multi_gpu --multi-gpu --use_deepspeed --use_fsdp --no_python --debug"
)
_MPI = _Launcher(
    switches="-q -v -l --oversubscribe --allow-run-as-root --tag-output --report-bindings --use-hwthread-cpus",
    two_valued="-mca --mca --gmca --prtemca -genv -env",
)
_CONDA = _Launcher("run", valued="-n --name -p --prefix --cwd -r --root-prefix -e --env")
_IN_PROJECT = _Launcher("run", valued="-C --directory -P -p --project -e --environment --manifest-path")
_APPTAINER = _Launcher(
    "exec", valued="-B --bind --env --env-file -H --home --pwd --cwd -o --overlay -W --mount", operands=1
)
_LAUNCHERS = {
    **dict.fromkeys(["python", "pypy", "ipython"], _PYTHON),
    **dict.fromkeys(["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"], _SHELL),
    **dict.fromkeys(["torchrun", "torch.distributed.run", "torch.distributed.launch"], _TORCH),
    **dict.fromkeys(["mpirun", "mpiexec", "mpiexec.hydra", "orterun", "horovodrun"], _MPI),
    **dict.fromkeys(["conda", "mamba", "micromamba"], _CONDA),
    **dict.fromkeys(["poetry", "pipenv", "pdm", "hatch", "pixi", "rye"], _IN_PROJECT),
    **dict.fromkeys(["apptainer", "singularity"], _APPTAINER),
    **dict.fromkeys(["nohup", "setsid", "exec", "mpi4py", "pdb"], _Launcher(valued="")),
    "accelerate": _ACCELERATE._replace(verbs="launch"),
    "accelerate.commands.launch": _ACCELERATE,
    "deepspeed": _Launcher(switches="--module --no_python --no_local_rank --no_ssh --force_multi"),
    "cProfile": _Launcher(valued="-o -s"),
    "uv": _Launcher(
        "run",
        switches="-m --module -s --script -q --quiet -v --frozen --locked --no-sync --no-project --no-dev "
        "--isolated --active --offline --all-extras --all-groups",
    ),
    "srun": _Launcher(switches="-l --label -u --unbuffered -K -O -Q -v --exclusive --exact --overlap --pty"),
    "env": _Launcher(valued="-u --unset -C --chdir", inline="-S"),
    "nice": _Launcher(valued="-n --adjustment"),
    "ionice": _Launcher(valued="-c --class -n --classdata"),
    "time": _Launcher(valued="-f --format -o --output"),
    "timeout": _Launcher(valued="-k --kill-after -s --signal", operands=1),
    "stdbuf": _Launcher(valued="-i -o -e"),
    "taskset": _Launcher(valued="", operands=1),
    "numactl": _Launcher(switches="-l --localalloc -a --all"),
    "xvfb-run": _Launcher(switches="-a --auto-servernum -l"),
    "nsys": _Launcher("profile"),
    "Rscript": _Launcher(valued="", inline="-e"),
    "julia": _Launcher(valued="-t --threads -p --procs -J --sysimage -L --load -C", inline="-e -E --eval"),
    "perl": _Launcher(valued="-I", inline="-e -E"),
    "ruby": _Launcher(valued="-I -r", inline="-e"),
    "node": _Launcher(valued="-r --require --import", inline="-e --eval -p --print"),
    "lua": _Launcher(valued="-l", inline="-e"),
    "octave": _Launcher(valued="-p --path", inline="--eval"),
}
_SCRIPT_ENDINGS = ".py", ".sh", ".R", ".jl"
# In a line for the shell, these only prepare for the command that matters.
_PREPARING = frozenset(
    {"cd", "pushd", "source", ".", "export", "set", "unset", "module", "ml", "mkdir", "ulimit", "conda"}
)
_ASSIGNMENT = r"[A-Za-z_]\w*="
# What ends a command, a redirection with its file, or a word.
_WORD = r"""(?:[^\s;&|()<>'"\\]|\\.|'[^']*'|"[^"]*")+"""
_TOKEN = rf"(\d*[<>]{{1,3}}&?\s*{_WORD})|([;&|()\n])|({_WORD})"
# A script is near the start, however long the rest is.
MOST_WORDS, MOST_CHARACTERS = 100, 2000


def program_of(command: Sequence[str]) -> str:
    """The path of the script, the name of the module, or else the innermost program."""
    *_, innermost = layers(command)
    return innermost[0]


def program_of_line(line: str) -> str:
    """The same for a line of the shell."""
    commands = list(_commands(line))
    others = (words[0] for words in commands if words[0] not in _PREPARING)
    return _script_among(commands) or next(others, None) or (line.split(maxsplit=1) or [""])[0]


def layers(command: Sequence[str]) -> Iterator[list[str]]:
    """The command, then the one that it launches, and so on."""
    words = list(command[:MOST_WORDS])
    while words:
        yield words
        words = _launched(launcher, words[1:]) if (launcher := _launcher(words[0])) else []


def shell_line(command: list[str]) -> str | None:
    """Its text, if it is the likes of `bash -ec TEXT`."""
    words = command[1:] if _launcher(command[0]) is _SHELL else []
    while words and words[0].startswith(("-", "+")):
        option = _last_of_bundle(_SHELL, words.pop(0))
        if option == "-c":
            return next((word for word in words if not word.startswith("-")), "")
        del words[: _values_of(_SHELL, option, words)]
    return None


def _script_among(commands: list[list[str]]) -> str | None:
    for words in commands:
        if (program := program_of(words)) != words[0] or program.endswith(_SCRIPT_ENDINGS):
            return program
    return None


def _launcher(program: str) -> _Launcher | None:
    name = program.rpartition("/")[2]
    return _LAUNCHERS.get(name) or _LAUNCHERS.get(name.rstrip("0123456789."))


def _launched(launcher: _Launcher, words: list[str]) -> list[str]:
    """The script or the command, with what follows it. It is empty if there is none."""
    verbs, operands = launcher.verbs.split(), launcher.operands
    while words:
        word, *words = words
        if word == "-" or not word:
            break
        if word.startswith("-") or (launcher is _SHELL and word.startswith("+")):
            option = _last_of_bundle(launcher, word)
            if launcher is _PYTHON and (module := re.fullmatch(r"-[bBdEiIOPqsSuv]*m(.*)", word)):
                return [module[1], *words] if module[1] else words
            if launcher is _SHELL and option == "-c":
                line = next((word for word in words if not word.startswith("-")), "")
                return [script] if (script := _script_among(list(_commands(line)))) else []
            if option in launcher.inline.split():
                break
            del words[: _values_of(launcher, option, words)]
        elif verbs:
            if word not in verbs:
                break
            verbs = []
        elif operands:
            operands -= 1
        elif not re.match(_ASSIGNMENT, word):
            return [word, *words] if word.strip("./") else []
    return []


def _last_of_bundle(launcher: _Launcher, word: str) -> str:
    """Of `-euo`, only `-o` can take a value."""
    if launcher is _SHELL and re.fullmatch(r"[-+][A-Za-z]+", word):
        return "-c" if "c" in word else word[0] + word[-1]
    return "-c" if launcher is _PYTHON and re.match(r"-[bBdEiIOPqsSuv]*c", word) else word


def _values_of(launcher: _Launcher, option: str, following: list[str]) -> int:
    if option in launcher.two_valued.split():
        return 2
    if launcher.valued is not None:
        return option in launcher.valued.split()
    if option == "--" or option in launcher.switches.split() or re.match(r"-[A-Za-z][0-9]|.*=", option):
        return 0
    # The option may be a switch that is not listed, so what looks like the command is not taken for its value.
    value = following[0] if following else "-"
    return not (value.startswith("-") or value.endswith(_SCRIPT_ENDINGS) or _launcher(value))


def _commands(line: str) -> Iterator[list[str]]:
    """Without their variables and redirections. shlex would take minutes over a million lines."""
    words: list[str] = []
    for _, end, word in [*re.findall(_TOKEN, line[:MOST_CHARACTERS]), ("", ";", "")]:
        if word.startswith("#") or end:
            if words:
                yield words
            if not end:
                return
            words = []
        elif word and (words or not re.match(_ASSIGNMENT, word)):
            words.append(word[1:-1] if word[0] == word[-1] and word[0] in "'\"" else word)
