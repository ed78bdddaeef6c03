"""`--params`, and the folders and logs that a sweep names."""

import httpx
import pytest

from gpuce import Client
from gpuce.testing.driver import eventually
from tests.support import damage
from tests.support.schedulers import pbs
from tests.support.service import serving

RUNS = 'name;Learning rate;id;note\r\na;0.10;7;"x;\r\ny"\r\nb;1e-3;8;\r\n;;;\r\n'.encode("utf-16")
SAYS = "echo", "{name}", "{learning_rate}"


@pytest.fixture
def gpuce(gpuce):
    gpuce.write("runs.csv", RUNS)
    return gpuce


def planned(gpuce, *words, **options):
    return [" ".join(job["command"]) for job in gpuce.json("submit", "--dry-run", *words, **options)]


def warned(gpuce, *words):
    return gpuce("submit", "--dry-run", *words).stderr


def test_each_row_is_a_job_and_a_key_holds_for_the_same_table(gpuce):
    words = "--params", "runs.csv", "--key", "k", "--name", "run", "--stdout", "a/logs/{name}-{id}", *SAYS
    first, second = gpuce.sweep(*words)
    later = gpuce.sweep("--params", "runs.csv", "--after-each", first, second, *SAYS)
    assert (gpuce.output(first), gpuce.output(second)) == ("a 0.10\n", "b 1e-3\n")
    assert gpuce.show(first)["params"] == {"name": "a", "learning_rate": "0.10", "id": "7", "note": "x;\ny"}
    assert (gpuce.folder / "a/logs/b-2").read_text() == "b 1e-3\n"
    assert gpuce.output(later[1]) == "b 1e-3\n"
    assert gpuce.sweep(*words) == [first, second]
    gpuce.write("runs.csv", "name,learning rate\na,0.10\nb,1e-4\n")
    assert "which is different" in gpuce.refusal("submit", *words)


def test_it_combines_with_lines_and_values_and_comes_from_job_files(gpuce):
    gpuce.write("lines", "echo {x}{n}\ntrue {x}{n}\n")
    found = planned(gpuce, "--commands", "lines", "--param", "n=1,2", "--params", "-", input="x\na\nb\n")
    assert found == [f"bash -c {word} {x}{n}" for word in ("echo", "true") for x in "ab" for n in "12"]
    gpuce.write("file.toml", 'command = ["echo", "{Learning rate}"]\nparams = "runs.csv"')
    assert planned(gpuce, "file.toml") == ["echo 0.10", "echo 1e-3"]
    gpuce.write("rows.toml", 'command = ["echo", "{name}"]\nparams = [{name = 1}, {name = true}]')
    assert planned(gpuce, "rows.toml") == ["echo 1", "echo true"]
    assert planned(gpuce, "rows.toml", "--params", "runs.csv") == ["echo a", "echo b"]


def test_a_table_that_does_not_fit_its_job_is_refused(gpuce):
    gpuce.write("titled.csv", "March\nlr,seed\n0.1,1\n")
    gpuce.write("wrong.toml", "params = {lr = [1, 2]}")
    for words, message in [
        (["--params", "titled.csv", "echo", "{lr}"], "there is no column 'lr'; the table's first row"),
        (["--params", "runs.csv", "echo", "{id}"], "give the column id another name"),
        (["--params", "runs.csv", "--param", "note=1", "echo", "{note}"], "both a column and a --param"),
        (["--params", "runs.csv", "--param", "n=1..500001", "echo", "{n}"], "at most 1,000,000 jobs"),
        (["--params", "runs.csv", "--params", "runs.csv", "true"], "give --params once"),
        (["--params", "lr=1,2", "true"], "did you mean --param?"),
        (["--params", "-", "--commands", "-"], "only one of"),
        (["wrong.toml"], "write param"),
    ]:
        assert message in gpuce.refusal("submit", *words)


def test_what_is_probably_a_mistake_is_warned_of(gpuce):
    gpuce.write("t.csv", "model;lr;size\na;0,1;1,2,3\na;2;4\n")
    said = warned(gpuce, "--params", "t.csv", "--stdout", "{model}", "echo", "{lr}", "{sise}", "{print $1}")
    assert "lr has '0,1', which the job gets with its comma" in said
    assert "{sise} is no column, and stays as it is; did you mean size?" in said
    assert "several jobs will write to {model}" in said and said.count("\n") == 3
    assert not warned(gpuce, "--params", "t.csv", "--stdout", "{size}", "true")
    gpuce.write("sums.csv", "model,lr,depth\na,0.1,3\nb,#DIV/0!,None\nTotal:,1e-1,3\n")
    said = warned(gpuce, "--params", "sums.csv", "echo", "{lr}", "{depth}")
    assert "lr has '#DIV/0!' among its numbers" in said and "the last row, 'Total:'" in said
    assert "depth" not in said
    assert "none of the columns" in warned(gpuce, "--params", "t.csv", "true")
    assert "here, write {name}-{id}.out" in warned(gpuce, "--stdout", "%x-%4j.out", "true")


def test_each_job_runs_in_the_folder_that_its_parameters_name(gpuce):
    for name in "a", "b":
        (gpuce.folder / name).mkdir()
        gpuce.write(f"{name}/go", "#!/bin/sh\necho $PWD", 0o755)
    words = "--cwd", "{d}", "--stdout", "log", "--", "./go"
    submitted = gpuce("submit", "--wait", "--param", f"d=a,{gpuce.folder}/b", *words)
    assert not submitted.stderr.count("warning")
    for name in "a", "b":
        assert (gpuce.folder / name / "log").read_text() == f"{gpuce.folder}/{name}\n"
    assert f"there is no folder {gpuce.folder}/c" in gpuce.refusal("submit", "--param", "d=a,c", *words)
    assert f"no folder {gpuce.folder}/c yet" in warned(gpuce, "--after", 1, "--param", "d=a,c", *words)
    assert "takes no parameters" in gpuce.refusal("submit", "--param", "d=a", "--output", "x", *words)


def test_a_batch_systems_jobs_have_their_rows_folders_and_logs(gpuce, folder):
    cluster = pbs.Torque(folder / "cluster")
    gpuce.environ |= cluster.install()
    gpuce.configure('[targets.torque]\npoll_interval = "0.4s"\n')
    for name in "a", "b":
        (gpuce.folder / name).mkdir()
    words = "--on", "torque", "-g0", "--params", "runs.csv", "--cwd", "{name}", "--stdout", "logs/{id}"
    gpuce("submit", "--wait", *words, *SAYS)
    assert [(gpuce.folder / log).read_text() for log in ("a/logs/1", "b/logs/2")] == ["a 0.10\n", "b 1e-3\n"]
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


def test_jobs_that_the_store_has_lost_come_back_with_their_rows(gpuce):
    gpuce("drain", "local")
    gpuce.sweep("--params", "runs.csv", "--param", "n=1,2", *SAYS, "{n}")
    before = [job["command"] for job in gpuce.json("ls")]
    (gpuce.folder / "runs.csv").unlink()
    with damage.daemon_kept_away(gpuce) as store:
        damage.lose_log(store)
    assert [(job["state"], job["command"]) for job in gpuce.json("ls")] == [("held", one) for one in before]


def test_a_logs_folder_is_not_made_where_a_disk_may_be_missing(gpuce):
    assert not warned(gpuce, "--stdout", f"{gpuce.folder}/logs/{{id}}", "true")
    for path in f"{gpuce.folder}/scratch/logs/{{id}}", "runs.csv/{id}":
        assert "there is no folder" in gpuce.refusal("submit", "--stdout", path, "true")


def test_python_takes_rows_or_a_file(gpuce):
    client = Client(home=gpuce.home, pretend=2)
    try:
        jobs = client.sweep(SAYS, gpuce.folder / "runs.csv")
        jobs += client.sweep(SAYS, ({"name": name, "learning_rate": 0.5} for name in "c"))
        assert [client.logs(job).stdout for job in client.wait(jobs)] == ["a 0.10\n", "b 1e-3\n", "c 0.5\n"]
    finally:
        gpuce("--pretend", 2, "daemon", "stop")


def test_a_service_takes_a_table_and_keeps_its_logs_in_the_sandbox(gpuce):
    token = gpuce("token", "create").stdout.strip()
    with serving(gpuce) as url:
        jobs = gpuce.sweep("--params", "runs.csv", *SAYS, env={"GPUCE_SERVER": url, "BEARER_TOKEN": token})
        assert gpuce.output(jobs[1]) == "b 1e-3\n"

        def post(rows):
            job = {"command": ["echo", "{n}"], "options": {"stdout": "{n}/log"}, "table": rows}
            headers = {"Authorization": f"Bearer {token}"}
            return httpx.post(f"{url}/api/v1/jobs", json=job, headers=headers, timeout=120, trust_env=False)

        assert gpuce.output(post([{"n": 1}, {"n": 2}]).json()["id"] + 1) == "2\n"
        assert "could lead out" in post([{"N": "a"}, {"N": ".."}]).text
