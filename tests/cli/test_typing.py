"""Short flags, the optional `--`, and the words that people bring from other tools."""

import re

import pytest

from gpuce.api.options import OPTIONS, flag
from gpuce.cli import command_names, foreignwords, main
from gpuce.cli.jobflags import parse_job
from gpuce.cli.parsing import Parser
from gpuce.formats.options import parse_options
from gpuce.model.errors import Refused


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUCE_HOME", str(tmp_path / "state"))


def parsed(line):
    return parse_job(Parser("submit", "submit"), line.split())


@pytest.mark.parametrize(
    ("line", "command", "options"),
    [
        ("-g 2 -t 1h -p long -J fit env", "env", {"gpus": "2", "time": "1h", "queue": "long", "name": "fit"}),
        ("-g2 -t1h -pgpu -Jfit -- env", "env", {"gpus": "2", "time": "1h", "queue": "gpu", "name": "fit"}),
        ("--share python -u a.py --lr 1 -h", "python -u a.py --lr 1 -h", {"share": True}),
        ("-g0 env run -- x -- -g 1", "env run -- x -- -g 1", {"gpus": "0"}),
        ("env --", "env --", {}),
        ("-- env --time 1 -gpus", "env --time 1 -gpus", {}),
        ("python a.toml -gpus", "python a.toml -gpus", {}),
        ("-g1 job.toml -t 1h -- env", "env", {"gpus": "1", "time": "1h"}),
        ("--after 1 2 5-7 -g1 -- env", "env", {"after": ["1 2 5-7"], "gpus": "1"}),
        ("--after=1 2 --after-any 3 sweep:4 env 5", "env 5", {"after": ["1 2"], "after_any": ["3 sweep:4"]}),
        ("job.toml --after-each 1 2 3", "", {"after_each": ["1 2 3"]}),
        ("--after 1 7z --after 2 3", "7z --after 2 3", {"after": ["1"]}),
    ],
)
def test_the_options_end_at_the_first_word_that_is_not_one(line, command, options):
    assert parsed(line)[1:] == (command.split(), options)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("python a.py --gpus=2", "--gpus goes to python; if it is meant for gpuce, put it before python"),
        ("python a.py -g2", "-g goes to python"),
        ("python a.py -t 1h", "-t goes to python"),
        ("-J my first-try -- python a.py", "first-try is taken for the program"),
        ("python a.py --lr 2 --help", None),
        ("env run -- --gpus 2", None),
        ("-- python a.py --gpus 2", None),
    ],
)
def test_a_word_that_may_be_misplaced_is_noted(line, said, capsys):
    parsed(line)
    notes = capsys.readouterr().err
    assert said in notes if said else not notes


def test_a_script_whose_name_is_a_number_is_no_id(tmp_path):
    (tmp_path / "2").write_text("#!/bin/sh\n")
    arguments, command, options = parsed("--after 1 2")
    assert (arguments.script, command, options) == (True, ["2"], {"after": ["1"]})


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("submit --gres gpu:1 env", "did you mean --gpus?"),
        ("submit --mail-type=END env", "did you mean --notify?"),
        ("submit --cpus-per-task 4 env", "did you mean --cpus?"),
        ("submit -N2 env", "did you mean --nodes?"),
        ("submit --array=1-5 env", "--param i=0..9"),
        ("submit --exclusive env", "--native=--exclusive"),
        ("submit -gpus 2 env", "did you mean --gpus?"),
        ("submit -share env", "did you mean --share?"),
        ("submit --max 2 env", "did you mean --max-r"),
        ("submit --privileged env", "see `gpuce submit --help`"),
        ("submit job.toml python a.py", "put -- before the command"),
        ("run -it bash", "gives the program your terminal"),
        ("run -v /data:/data bash", "did you mean --mount?"),
        ("run --rm bash", "leave it out"),
        ("run --param a=1 env", "only `gpuce submit` takes it"),
        ("update 1 --job-name x", "did you mean --name?"),
        ("cancel -u alice", "did you mean --user?"),
        ("wait --gres", "see `gpuce wait --help`"),
        ("ps", "did you mean `gpuce ls`?"),
        ("status", "did you mean `gpuce ls`?"),
        ("queue", "did you mean `gpuce ls`?"),
        ("kill 1", "did you mean `gpuce cancel`?"),
        ("sbatch job.sh", "did you mean `gpuce submit`?"),
        ("build", "see `gpuce --help`"),
        ("--gpus 2 run env", "options go after the command"),
    ],
)
def test_a_word_from_elsewhere_leads_to_ours(line, advice, capsys):
    assert main(line.split()) in (2, 125)
    assert advice in capsys.readouterr().err


def test_the_advice_names_only_what_gpuce_has():
    commands = re.findall(r"gpuce (\w+)", " ".join([*foreignwords._COMMANDS, *foreignwords._JOB_OPTIONS]))
    flags = re.findall(r"(?<!=)--\w[\w-]*", " ".join(foreignwords._JOB_OPTIONS))
    assert set(commands) <= set(command_names())
    assert set(flags) <= {*map(flag, OPTIONS), "--param", "--wait", "--dry-run"}


@pytest.mark.parametrize(
    ("time", "advice"),
    [
        ("30", "Slurm means by it, write 30m"),
        ("10:00", "hours or minutes.* write 10m"),
        ("1:30", "write 90s"),
        ("1-12", "write 36h"),
        ("UNLIMITED", "leave the option out"),
        ("soon", "or 2d$"),
    ],
)
def test_a_time_without_a_unit_is_refused_with_slurms_meaning(time, advice):
    with pytest.raises(Refused, match=advice):
        parse_options({"time": time})


def test_short_flags_submit_run_and_change_jobs(gpuce):
    assert gpuce("run", "-g2", "printenv", "GPUCE_GPU_COUNT").stdout == "2\n"
    gpuce("drain", "local")
    earlier = gpuce.sweep("--param", "n=1,2", "echo", "{n}")
    job = gpuce.submit("-t1h", "--after", *earlier, "echo", "run", "--", "x")
    gpuce("update", job, "-g3", "-t", "2h", "-J", "new")
    assert "write 30m" in gpuce.refusal("update", job, "-t", 30)
    shown = gpuce.show(job)
    assert (shown["name"], shown["request"]["gpus"], shown["request"]["time"]) == ("new", 3, 7200)
    gpuce("cancel", earlier[1])
    assert f"job {earlier[1]}" in gpuce.finish(job)["reason"]
    gpuce("retry", earlier[1], job, "-g0")
    gpuce("undrain", "local")
    assert gpuce.output(job) == "run -- x\n"


def test_options_may_come_before_the_subcommands_of_usage(gpuce):
    assert gpuce.json("usage", "correct", "--faulty") == gpuce.json("usage", "--faulty", "--json", "correct")
    assert "which runs?" in gpuce.refusal("usage", "--json", "correct", "--set", "time=1h", "--reason", "r")
    assert gpuce.json("usage", "--user", "correct")["rows"] == []


def test_a_switch_of_the_default_settings_is_turned_off_for_one_job(gpuce):
    gpuce.configure("[defaults]\nclean_env = true\n")
    says = "sh", "-c", "echo ${WORD:-none}"
    jobs = [gpuce.submit(*off, *says, env={"WORD": "mine"}) for off in ([], ["--no-clean-env"])]
    assert list(map(gpuce.output, jobs)) == ["none\n", "mine\n"]
