"""A host as a target, behind a stand-in for ssh."""

import shutil

from gpuce.testing.driver import eventually


def gated(gate, then="true"):
    return "sh", "-c", f"echo up; until [ -e {gate} ]; do sleep 0.05; done; {then}"


def start(laptop, gate, *options, then="true"):
    job = laptop.submit("--on", "box", *options, "--", *gated(gate, then))
    eventually(lambda: laptop("logs", job).stdout == "up\n", "a live log")
    laptop.reach(job, "running")
    return job


def test_a_job_has_its_submitters_id_and_only_the_variables_that_it_names(hosts, laptop):
    box = hosts.add("box")
    for _ in range(2):
        box.there.submit("--gpus", 0, "true")
    script = "echo {id} $GPUCE_JOB_ID $NAMED ${EXPORTED:-absent}; echo bad >&2; exit 3"
    words = "--on", "box", "--param", "n=7", "--env", "NAMED={n}", "--gpus", 2, "sh", "-c", script
    job = laptop.submit(*words, env={"EXPORTED": "secret"})
    shown, logs = laptop.finish(job), laptop("logs", job)
    assert (job, shown["native_id"], shown["target"]) == (1, "3", "box")
    assert (shown["exit_code"], len(shown["gpus"]), shown["log_tail"][-3:]) == (3, 2, "bad")
    assert (logs.stdout, logs.stderr) == ("1 1 7 absent\n", "bad\n")
    assert shown["folder_on_host"] == box.there.show(3)["cwd"]
    assert f"box:{shown['folder_on_host']}" in laptop("show", job).stdout


def test_retries_and_dependants_go_on_while_the_laptop_is_away(hosts, laptop, folder):
    box = hosts.add("box")
    work = gated(folder / "gate", "echo {n}.$GPUCE_ATTEMPT; [ {n}$GPUCE_ATTEMPT != 11 ] && [ {n} != 3 ]")
    first = laptop.sweep("--on", "box", "--param", "n=1..3", "--retries", 1, "--", *work)
    each = laptop.sweep("--on", "box", "--param", "m=a,b,c", "--after-each", "sweep:1", "echo", "{m}")
    last = laptop.submit("--on", "box", "--after-any", "sweep:4", "echo", "last")
    box.cut(closing=True)
    laptop.kill_daemon()
    (folder / "gate").touch()
    box.there("wait", "--all", status=None)
    assert [job["state"] for job in box.there.json("ls", "--all")][-1] == "succeeded"

    box.mend()
    laptop("wait", *first, *each, last, status=1)
    assert [laptop("logs", job).stdout for job in first[:2]] == ["up\n1.1\nup\n1.2\n", "up\n2.1\n"]
    ended = [(job["state"], job["attempts"]) for job in laptop.json("ls", "--all")]
    assert ended[:3] == [("succeeded", 2), ("succeeded", 1), ("failed", 2)]
    assert ended[3:] == [("succeeded", 1), ("succeeded", 1), ("cancelled", 0), ("succeeded", 1)]
    assert "job 3 to succeed" in laptop.show(each[2])["reason"]
    assert laptop.output(last) == "last\n"
    assert laptop.json("usage")["total"]["jobs"] == 8


def test_a_job_that_waits_for_one_elsewhere_is_said_to_need_the_laptop(hosts, laptop, folder):
    hosts.add("box")
    here = laptop.submit("--gpus", 0, "--", *gated(folder / "gate"))
    submitted = laptop("submit", "--on", "box", "--after", here, "echo", "next")
    assert "box does not have job 2 yet" in submitted.stderr and "waits for job 1" in submitted.stderr
    (folder / "gate").touch()
    assert laptop.output(2) == "next\n"


def test_out_of_reach_jobs_are_stale_and_commands_wait_for_the_link(hosts, laptop, folder):
    box = hosts.add("box")
    running, dropped = start(laptop, folder / "gate", then="echo done"), start(laptop, folder / "never")
    box.cut(closing=True)
    eventually(lambda: laptop.show(running)["stale"], "the job to be stale")
    submitted = laptop("submit", "--on", "box", "echo", "late")
    assert "box does not have job 3 yet" in submitted.stderr
    assert laptop.show(3)["reason_code"] == "unreachable"
    assert "out of reach" in laptop("suspend", running, status=None).stderr
    laptop("cancel", dropped)
    assert laptop.output(laptop.submit("--gpus", 0, "echo", "here")) == "here\n"
    assert [laptop.show(job)["state"] for job in (running, dropped)] == ["running", "running"]

    box.mend()
    hosts.connect("box")
    eventually(lambda: not laptop.show(running)["stale"], "the job to be fresh")
    (folder / "gate").touch()
    assert (laptop.output(running), laptop.output(3)) == ("up\ndone\n", "late\n")
    assert laptop.finish(dropped)["state"] == "cancelled"


def test_controls_and_changes_reach_the_job_where_it_waits(hosts, laptop, folder):
    box = hosts.add("box")
    filler = start(laptop, folder / "gate", "--gpus", 4)
    job = laptop.submit("--on", "box", "sh", "-c", "echo $GPUCE_GPU_COUNT $GPUCE_ATTEMPT $WORD; false")
    outside = laptop.submit("--on", "box", "true")
    eventually(lambda: f"job {filler}" in str(laptop.json("why", job)), "the host's reason")
    laptop("hold", job)
    assert box.there.show(job)["state"] == laptop.show(job)["state"] == "held"
    assert "64" in laptop.refusal("update", job, "--gpus", 64)
    assert "has started" in laptop.refusal("update", filler, "--gpus", 1)
    laptop("update", job, "--gpus", 2, "--env", "WORD=new")
    laptop("release", job)
    box.there("cancel", outside)
    assert "outside" in laptop.finish(outside)["reason"]
    (folder / "gate").touch()
    laptop.finish(job)
    laptop("retry", job, "--gpus", 3)
    laptop.finish(job)
    assert laptop("logs", job).stdout == "2 1 new\n3 2 new\n"


def test_what_the_host_refuses_leaves_no_job(hosts, laptop):
    box = hosts.add("box")
    assert "64" in laptop.refusal("submit", "--on", "box", "--gpus", 64, "true")
    assert "box refused" in laptop("submit", "--on", "box", "no-such-program", status=None).stderr
    assert laptop.json("ls", "--all") == box.there.json("ls", "--all") == []


def test_the_host_reads_a_scripts_directives(hosts, laptop):
    hosts.add("box")
    body = "echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_JOB_ID $GPUCE_GPU_COUNT; echo err >&2"
    laptop.submit("--gpus", 0, "true")
    laptop.write("job.sbatch", f"#!/bin/sh\n#SBATCH -a 0,7 -G2 -p big -o %j.out\n{body}\n")
    submitted = laptop("submit", "--on", "box", "--wait", "job.sbatch")
    assert "does not use" in submitted.stderr
    assert [(laptop.folder / f"{job}.out").read_text() for job in (2, 3)] == ["0 2 2\nerr\n", "7 2 2\nerr\n"]


def test_a_long_log_arrives_whole_although_the_daemon_is_killed(hosts, laptop):
    hosts.add("box")
    job = laptop.submit("--on", "box", "seq", 900_000)
    eventually(lambda: laptop("logs", "-n", 1, job).stdout, "some output")
    laptop.kill_daemon()
    assert laptop.output(job).split() == list(map(str, range(1, 900_001)))


def test_a_host_that_has_lost_its_queue_has_no_other_job_cancelled(hosts, laptop, folder):
    box = hosts.add("box")
    job = start(laptop, folder / "never")
    box.cut(closing=True)
    eventually(lambda: not box.running("stdio"), "the agent to end")
    box.there.close()
    eventually(lambda: not box.kill(), "the host to be idle")
    shutil.rmtree(box.there.home)
    other = box.there.submit("--", *gated(folder / "never"))
    assert str(other) == laptop.show(job)["native_id"]
    box.mend()
    assert "no longer lists" in eventually(
        lambda: (said := laptop("suspend", job, status=None).stderr) and "out of reach" not in said and said
    )
    laptop("cancel", job)
    laptop("host", "remove", "box", "--force")
    assert laptop.show(job)["ended_at"] and not box.there.show(other)["ended_at"]


def test_purge_brings_the_files_home_and_clears_the_host(hosts, laptop):
    box = hosts.add("box")
    laptop.output(job := laptop.submit("--on", "box", "sh", "-c", "echo 0.5 >loss"))
    box.cut(closing=True)
    assert "must come home first" in laptop("purge", job, status=None).stderr
    box.mend()
    laptop("purge", job)
    assert (laptop.folder / "loss").read_text() == "0.5\n"
    assert box.there.json("ls", "--all") == [] and not list(box.home.rglob("loss"))


def test_a_store_that_has_lost_a_hand_over_does_not_run_the_job_again(hosts, laptop, folder):
    box = hosts.add("box")
    laptop.output(laptop.submit("--gpus", 0, "true"))
    laptop("daemon", "stop")
    (store,) = laptop.home.glob("hosts/*/store.db")
    earlier = store.read_bytes()
    job = start(laptop, folder / "gate")
    laptop("daemon", "stop")
    store.write_bytes(earlier)
    laptop.reach(job, "running")
    (folder / "gate").touch()
    assert laptop.output(job) == "up\n" and len(box.there.json("ls", "--all")) == 1
