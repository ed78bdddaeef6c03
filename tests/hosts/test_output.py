"""A project's whole way through the commands: to a host that is a target, and back with `gpuce output`."""

import os
from pathlib import Path

from gpuce.testing.driver import eventually
from tests.support.travel import files_in, write

ON_BOX = "--on", "box", "--gpus", 0
WAIT = 'until [ -e "$HOME/go" ]; do sleep 0.05; done'


def test_a_job_runs_the_project_as_it_was_and_its_files_come_back(hosts, laptop):
    box = hosts.add("box", setup=["export A=set-up"], folders={"data": "sets"})
    write(box.home, {"sets/x": "far"})
    laptop.execute("git", "init", "-q")
    script = f"echo $A $(cat data/x key.pem) $(ls .en? 2>&-) > first; {WAIT}; echo 2 > second"
    write(
        laptop.folder,
        {"run.sh": script, ".gitignore": "scratch", ".env": "", "key.pem": "k", "scratch/old": ""},
    )
    done = laptop("submit", *ON_BOX, "--", "sh", "run.sh", "key.pem", laptop.folder / "scratch")
    assert "secret: .env;" in done.stderr and "by its path on this machine" in done.stderr
    assert "--snapshot" not in done.stderr
    job, first = int(done.stdout), laptop.folder / "first"
    write(laptop.folder, {"run.sh": "edited", "second": "own"})
    eventually(lambda: laptop("output", job) and first.exists() and first.read_text(), "the first file")
    assert first.read_text() == "set-up fark\n"
    write(box.home, {"go": ""})
    assert laptop.finish(job)["state"] == "succeeded"
    assert laptop.json("output", job) == [f"second.gpuce-{job}"]
    assert "no new files" in laptop("output", job).stderr
    assert laptop.json("output", job, "--dir", "all") == ["all/first", "all/second"]
    assert [(laptop.folder / name).read_text() for name in ("run.sh", "second")] == ["edited", "own"]

    ignored = laptop.submit(*ON_BOX, "--cwd", "scratch", "--", "touch", "new")
    laptop.finish(ignored)
    laptop("purge", job, ignored)
    assert sorted(os.listdir(laptop.folder / "scratch")) == ["new", "old"]
    assert os.listdir(box.there.home / "work/copies") == []


def test_a_sweeps_files_come_from_all_its_hosts(hosts, laptop):
    for name in "a", "b":
        hosts.add(name, setup=[f"export PLACE={name}"])
    script = "echo {n} > {n}.txt; echo $PLACE > place; " + WAIT
    jobs = laptop.sweep("--on", "a,b", "--gpus", 4, "--param", "n=1,2", "--", "sh", "-c", script)
    assert {laptop.reach(job, "running")["target"] for job in jobs} == {"a", "b"}
    for name in "a", "b":
        write(hosts[name].home, {"go": ""})
    laptop("wait", *jobs)
    laptop("output", f"sweep:{jobs[0]}")
    files = files_in(laptop.folder)
    assert {files.pop("place"), files.pop(f"place.gpuce-{jobs[0]}")} == {"a\n", "b\n"}
    assert files == {"1.txt": "1\n", "2.txt": "2\n"}


def test_a_sandbox_has_its_inputs_and_its_outputs_reach_their_destinations_here(hosts, laptop, folder):
    hosts.add("box")
    write(laptop.folder, {"in": "sent", "other": ""})
    (results := folder / "results").mkdir()
    jdl = f"""Executable = "/bin/sh"; Arguments = "-c 'cp in a.out; ls > list; cp in b.out'"; InputSandbox = {{"in"}};
        OutputSandbox = {{"*.out", "list"}}; OutputSandboxBaseDestURI = "file://{results}";"""
    job = laptop.submit("--on", "box", laptop.write("job.jdl", jdl))
    assert laptop.finish(job)["state"] == "succeeded"
    expected = {"a.out": "sent", "b.out": "sent", "list": "a.out\nin\nlist\n"}
    assert files_in(results) == expected

    jobs = laptop.sweep(
        *ON_BOX,
        "--input",
        "in",
        "--output",
        "d",
        "--param",
        "n=1,2",
        "--",
        "sh",
        "-c",
        "mkdir d; cp in d/{n}",
    )
    laptop("wait", *jobs)
    (laptop.folder / f"job-{jobs[0]}").mkdir()
    (laptop.folder / f"job-{jobs[0]}/d").symlink_to(results)
    paths = [f"job-{jobs[0]}/d.gpuce-{jobs[0]}/1", f"job-{jobs[1]}/d/2"]
    assert laptop.json("output", f"sweep:{jobs[0]}") == paths
    assert files_in(results) == expected and (laptop.folder / paths[1]).read_text() == "sent"


def test_a_job_from_the_home_folder_writes_to_a_folder_of_its_own(hosts, laptop):
    hosts.add("box")
    laptop.folder = laptop.user_home
    done = laptop("submit", *ON_BOX, "--", "sh", "-c", "ls -A > .bashrc")
    assert "runs in an empty folder" in done.stderr
    laptop.finish(job := int(done.stdout))
    assert laptop.json("output", job) == [f"job-{job}/.bashrc"]
    assert files_in(laptop.folder / f"job-{job}") == {".bashrc": ".bashrc\n"}


def test_a_dependant_is_told_that_it_will_not_see_its_parents_files(hosts, laptop):
    hosts.add("box")
    assert "will not see" not in (first := laptop("submit", *ON_BOX, "--", "true")).stderr
    assert "will not see" in laptop("submit", *ON_BOX, "--after", first.stdout.strip(), "--", "true").stderr


def test_a_dry_run_says_what_would_stay_at_home(hosts, laptop):
    hosts.add("box", send=["*.pem"])
    laptop.execute("git", "init", "-q")
    write(laptop.folder, {".gitignore": "data", "data/x": "", ".env": "", "a.pem": ""})
    said = laptop("submit", "--dry-run", *ON_BOX, "--", "ls", "data").stderr
    assert "secret: .env;" in said and "names data, which git ignores" in said


def test_purge_keeps_what_cannot_come_back_and_a_copy_that_is_in_use(hosts, laptop):
    box = hosts.add("box")
    script = f"test -e ../model || {{ echo weights > ../model; exit 1; }}; {WAIT}"
    laptop.finish(job := laptop.submit(*ON_BOX, "--", "sh", "-c", script))
    box.there("retry", far := laptop.show(job)["native_id"])
    assert "has not ended all its jobs" in laptop("purge", job, status=2).stderr
    write(box.home, {"go": ""})
    assert box.there.finish(int(far))["state"] == "succeeded"
    kept = laptop("purge", job).stderr.partition("kept on the host in ")[2].partition(",")[0]
    assert files_in(Path(kept)) == {"copy/model": "weights\n"}


def test_an_output_is_kept_beside_a_destination_that_has_been_edited(hosts, laptop, folder):
    box = hosts.add("box")
    (results := folder / "results").mkdir()
    laptop.write("run.sh", f"until [ -e {box.home}/go ]; do sleep 0.05; done; echo job > out")
    jdl = f"""Executable = "/bin/sh"; Arguments = "run.sh"; InputSandbox = {{"run.sh"}};
        OutputSandbox = {{"out"}}; OutputSandboxBaseDestURI = "file://{results}";"""
    job = laptop.submit("--on", "box", laptop.write("job.jdl", jdl))
    write(results, {"out": "own"})
    write(box.home, {"go": ""})
    assert f"out.gpuce-{job}" in " ".join(laptop.finish(job)["warnings"])
    assert files_in(results) == {"out": "own", f"out.gpuce-{job}": "job\n"}


def test_a_missing_folder_refuses_the_submission(hosts, laptop):
    box = hosts.add("box", folders={"data": "nowhere"})
    assert f"the host has no {box.home}/nowhere" in laptop.refusal("submit", *ON_BOX, "--", "true")
    assert laptop.json("ls") == []
