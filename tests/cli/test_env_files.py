"""References in an `--env-file`."""

import json

import pytest


def values(gpuce, text, *names, options=(), env=None):
    """What the job sees, and what its submitter is told."""
    gpuce.write("vars", text)
    answer = gpuce("submit", "--env-file", "vars", *options, "--", "/usr/bin/printenv", *names, env=env)
    return gpuce.output(int(answer.stdout.split()[-1])).splitlines(), answer.stderr


def test_they_are_filled_from_the_jobs_own_variables_and_the_lines_above(gpuce):
    text = "OLD=$PATH\nPATH=/opt/x:$PATH\nPATH=$PATH:/y\nHF=${SCRATCH}/hf\nT=~/$TYPED\nID=$GPUCE_JOB_ID/{n}"
    own = {"PATH": "/usr/bin", "SCRATCH": "/{n}$HOME", "HOME": "/h"}
    options = "--env", "TYPED=$SCRATCH", "--param", "n=7"
    seen, said = values(gpuce, text, "OLD", "PATH", "HF", "T", "ID", options=options, env=own)
    assert (seen, said) == (["/usr/bin", "/opt/x:/usr/bin:/y", "/{n}$HOME/hf", "/h/$SCRATCH", "1/7"], "")
    seen, said = values(gpuce, "P=$GPUCE_PORT", "P", "GPUCE_PORT")
    assert (seen[0], said) == (seen[1], "")


@pytest.mark.slow
def test_an_unset_name_stays_and_only_its_line_is_named(gpuce):
    gpuce("run", "--", "true", env={"hush": "the daemon's"})
    seen, said = values(gpuce, "A='$x'\nB=pa$hush", "A", "B")
    assert seen == ["$x", "pa$hush"]
    (warning,) = gpuce.show(2)["warnings"]
    assert warning.startswith("vars, line 2: ") and warning in said and "hush" not in said


@pytest.mark.slow
def test_a_clean_job_has_nothing_to_refer_to_but_a_sandboxs_login(gpuce):
    assert values(gpuce, "A=$MINE", "A", options=["--clean-env"], env={"MINE": "1"})[0] == ["$MINE"]
    boxed = "--clean-env", "--output", "none"
    assert values(gpuce, "PATH=/x:$PATH", "PATH", options=boxed) == (["/x:/usr/local/bin:/usr/bin:/bin"], "")


@pytest.mark.slow
def test_a_file_among_the_defaults_is_filled_in_too(gpuce):
    gpuce.configure(f"[defaults]\nenv_file = {json.dumps(str(gpuce.write('usual', 'A=$MINE/a')))}")
    assert values(gpuce, "B=$A/b", "B", env={"MINE": "m"})[0] == ["m/a/b"]


@pytest.mark.slow
def test_a_value_that_doubles_on_each_line_is_refused(gpuce):
    gpuce.write("vars", "A=$B\n" + "A=$A$A\n" * 60)
    assert "more than Linux allows" in gpuce.refusal("submit", "--env-file", "vars", "--", "true")
