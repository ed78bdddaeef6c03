import pkgutil
import sys

import pytest

from gpuce.cli import commands, main

# Each of these alone costs a good part of a bare Python start.
HEAVY = {"asyncio", "dataclasses", "msgspec", "pathlib", "rich", "shutil", "subprocess"}
COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]


def imports(gpuce, *words):
    report = gpuce.execute(sys.executable, "-X", "importtime", *words).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_the_quick_commands_import_nothing_heavy(gpuce):
    bare = imports(gpuce, "-c", "pass")
    for words in ["submit", "--gpus", "2", "--time", "1h", "--", "true"], ["ls"]:
        loaded = imports(gpuce, "-c", f"from gpuce.cli import main; main({words})") - bare
        assert "gpuce.connections" in loaded and not loaded & HEAVY


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"gpuce {command}" in capsys.readouterr().out.partition("examples:\n")[2].splitlines()[0]


def test_help_lists_every_command(capsys):
    assert main(["--help"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")}
    assert {"run", "serve"} <= set(COMMANDS) <= listed


def test_a_misspelt_command_gets_a_suggestion(capsys):
    assert main(["sumbit"]) == 2
    assert "did you mean submit?" in capsys.readouterr().err
