"""A program that cannot start is found at submission, and one that may is never refused."""

import sys

import pytest

from tests.support.jobs import gated, open_gate

PYTHON = sys.executable


@pytest.fixture
def scripts(gpuce):
    gpuce.write("good", "#!/bin/sh\necho good\n", 0o755)
    gpuce.write("plain", "#!/bin/sh\necho plain\n")
    gpuce.write("dos", "#!/bin/sh\r\necho dos\r\n", 0o755)
    gpuce.write("dosenv", "#!/usr/bin/env sh\r\necho dos\r\n", 0o755)
    gpuce.write("orphan", "#!/no/such/python\n", 0o755)
    gpuce.write("hello.py", "print('hello')")
    (gpuce.folder / "bin").mkdir()
    return gpuce


def test_what_cannot_start_is_refused_with_the_remedy(scripts):
    scripts.write("bin/python", "", 0o755)
    for command, remedy in [
        (["pyhton", "x.py"], "did you mean python?"),
        (["python train.py"], "separate words"),
        (["WANDB_MODE=offline", "python", "x.py"], "--env WANDB_MODE="),
        (["good"], "write ./good"),
        (["./plain"], "chmod +x ./plain"),
        (["./dos"], "dos2unix"),
        (["./dosenv"], "dos2unix"),
        (["./orphan"], "/no/such/python, is missing"),
        (["./bin"], "it is a folder"),
        (["./absent"], "--after"),
    ]:
        assert remedy in scripts.refusal("submit", "--env", f"PATH={scripts.folder}/bin", "--", *command)
    assert scripts.json("ls") == []


def test_what_can_start_is_taken_without_a_word(scripts):
    scripts.write("bin/a b=c", "#!/bin/sh\n", 0o755)
    scripts.write("bin/true", "")
    scripts.write("vars", "PATH=bin:$PATH")
    scripts.write("split", "#!/usr/bin/env -S true\r\n", 0o755)
    scripts.write("bare", "true\n", 0o755)
    for words in [
        ["--env-file", "vars", "--", "a b=c"],
        ["--env-file", "vars", "--", "true"],
        ["--cwd", "bin", "--", "../good"],
        ["--clean-env", "--", "true"],
        ["--param", "p=good,bare", "--", "./{p}"],
        ["--", "./split"],
    ]:
        assert "warning" not in scripts("submit", "--wait", *words).stderr


@pytest.mark.slow
def test_what_an_earlier_job_may_provide_gets_a_warning(scripts):
    first = scripts.submit("--gpus", 8, *gated())
    maker = scripts.submit("--gpus", 8, "--", "sh", "-c", "cp good made; chmod +x plain")
    waiting = [["--", "./made"], ["--after", maker, "--", "./plain"]]
    answers = [scripts("submit", "--priority", -1, *words) for words in waiting]
    assert all("warning: as things stand here, gpuce cannot run" in answer.stderr for answer in answers)
    near_miss = scripts("submit", "--env", f"PATH={scripts.folder}", "--", "goood").stderr
    assert "warning: as things stand here" in near_miss and "did you mean good?" in near_miss
    assert "separate words" in scripts.refusal("submit", "--after", first, "--", "python train.py")
    assert "dos2unix" in scripts.refusal("submit", "--", "./dos")
    open_gate(scripts)
    assert [scripts.output(int(answer.stdout)) for answer in answers] == ["good\n", "plain\n"]


@pytest.mark.slow
def test_what_is_not_certain_gets_a_warning(scripts):
    assert "cannot run ./absent" in scripts("submit", "--param", "p=absent,good", "--", "./{p}").stderr
    assert "Windows line ends" in scripts("submit", "--", "sh", "dos").stderr
    assert "no such program" in scripts("submit", "--dry-run", "--", "no-such-program").stderr


@pytest.mark.slow
def test_a_key_returns_its_job_even_if_the_program_has_gone(scripts):
    scripts.output(scripts.submit("--key", "k", "--", "./good"))
    (scripts.folder / "good").unlink()
    assert scripts.submit("--key", "k", "--", "./good") == 1


@pytest.mark.slow
def test_a_script_that_the_sandbox_will_lack_is_refused(scripts):
    for command in [PYTHON, "hello.py"], [PYTHON, "-u", "hello.py"], ["./good"], ["sh", "-c", "sh plain a"]:
        refusal = scripts.refusal("submit", "--output", "train.log", "--", *command)
        assert "--stdout" in refusal and "--input" in refusal
    for line in "sh plain", "sh plain > log 2>&1", "./good &> log":
        assert "--input" in scripts.refusal("submit", "--output", "log", "--commands", "-", input=line)
    scripts.write("bin/x.py", "")
    assert "as x.py" in scripts.refusal("submit", "--input", "bin/x.py", "--", PYTHON, "bin/x.py")
    assert "write ./good" in scripts.refusal("submit", "--input", "good", "--", "good")


@pytest.mark.slow
def test_a_sandbox_that_has_or_makes_what_is_named_is_taken(scripts):
    scripts.write("bin/x.py", "")
    for words in [
        ["--input", "hello.py", "--", PYTHON, "./hello.py"],
        ["--input", "bin", "--", PYTHON, "bin/x.py"],
        ["--output", "o", "--", PYTHON, scripts.folder / "hello.py"],
        ["--output", "o", "--", PYTHON, "-m", "this"],
        ["--output", "plain", "--", "touch", "plain"],
        ["--output", "o", "--", "sh", "-c", "echo true > new; sh new > plain"],
    ]:
        assert "will not be in" not in scripts("submit", "--wait", *words).stderr
    for words in ["touch", "plain"], ["sh", "-c", "sh plain > log || true"]:
        assert "names plain, which will not be" in scripts("run", "--output", "pl", "--", *words).stderr


@pytest.mark.slow
def test_the_first_of_some_lines_is_looked_at_too(scripts):
    def said(line):
        return scripts(
            "submit", "--commands", "-", input=line, env={"BASH_FUNC_module%%": "() { :; }"}
        ).stderr

    assert "cannot run pyhton" in said("pyhton x.py > log")
    assert "write ./good" in said("good")
    for line in "./good", "cd bin; ../good", "source plain", "A=1 ./good", "module load x", "f () { :; }; f":
        assert said(line) == ""
