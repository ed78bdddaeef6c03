"""`--on a,b`, with hosts behind a stand-in for ssh."""

from collections import Counter

from gpuce.testing.driver import eventually


def gated(folder):
    """Each job waits for a file that is named after its host, and notes that it ran."""
    script = f"echo $GPUCE_JOB_ID >>{folder}/ran; until [ -e {folder}/$WHERE ]; do sleep 0.05; done; echo $WHERE {{n}}"
    return "sh", "-c", script


def add(hosts, *names):
    added = [hosts.add(name, setup=[f"export WHERE={name}"]) for name in names]
    hosts.connect(*names)
    return added


def targets(laptop, *filters):
    return Counter(job["target"] for job in laptop.json("ls", "--all", *filters))


def test_jobs_are_dealt_by_free_cards_and_move_to_a_place_that_falls_idle(hosts, laptop, folder):
    a, b = add(hosts, "a", "b")
    b.there.reach(b.there.submit("--gpus", 2, "sleep", 900), "running")
    jobs = laptop.sweep("--on", "a,b", "--param", "n=1..12", "--", *gated(folder))
    assert targets(laptop) == {"a": 8, "b": 4} and targets(laptop, "--on", "b") == {"b": 4}
    assert (len(a.there.json("ls", "--all")), len(b.there.json("ls", "--all"))) == (8, 5)
    assert Counter(card["target"] for card in laptop.json("gpus", "--on", "all")) == {"a": 4, "b": 4}

    eventually(lambda: targets(laptop, "--state", "running") == {"a": 4, "b": 2}, "the cards to be full")
    staying = [job["id"] for job in laptop.json("ls", "--on", "a", "--state", "running")]
    (folder / "b").touch()
    eventually(lambda: targets(laptop, "--state", "succeeded") == {"b": 8}, "the waiting jobs to move")
    (folder / "a").touch()
    assert [laptop.output(job) for job in jobs] == [
        f"{'a' if job in staying else 'b'} {job}\n" for job in jobs
    ]
    assert sorted(map(int, (folder / "ran").read_text().split())) == jobs
    assert "moved" in [event["event"] for event in laptop.show(min({*jobs} - {*staying}))["events"]]
    laptop("purge", "sweep:1")
    assert a.there.json("ls", "--all") == []


def test_jobs_do_not_move_from_a_host_that_cannot_confirm_it(hosts, laptop, folder):
    a, _ = add(hosts, "a", "b")
    jobs = laptop.sweep("--on", "a,b", "--param", "n=1..12", "--", *gated(folder))
    a.cut(closing=True)
    for name in "ab":
        (folder / name).touch()
    a.there("wait", "--all")
    eventually(lambda: targets(laptop, "--state", "succeeded") == {"b": 6}, "b to be idle")
    laptop.kill_daemon()
    assert laptop.output(laptop.submit("--on", "a,b", "printenv", "WHERE")) == "b\n"
    a.mend()
    laptop("wait", "--all")
    assert targets(laptop) == {"a": 6, "b": 7}
    assert sorted(map(int, (folder / "ran").read_text().split())) == jobs


def test_a_place_that_refuses_gets_none(hosts, laptop, folder):
    (folder / "tools").mkdir()
    laptop.write(folder / "tools/tool", "#!/bin/sh\necho ran\n", 0o755)
    hosts.add("a")
    hosts.add("b", setup=[f"export PATH={folder}/tools:$PATH"])
    hosts.connect("a", "b")
    submitted = laptop("submit", "--on", "local,a,b", "--param", "n=1..6", "--wait", "tool", "{n}")
    assert "local gets none of it" in submitted.stderr and "a gets none of it" in submitted.stderr
    assert targets(laptop) == {"b": 6}
    refusal = laptop.refusal("submit", "--on", "a,b", "--gpus", 64, "true")
    assert "On a: " in refusal and "On b: " in refusal
    assert "did you mean" in laptop.refusal("submit", "--on", "a,locl", "true")


def test_dependants_are_dealt_beside_what_they_wait_for(hosts, laptop, folder):
    add(hosts, "a", "b")
    laptop.sweep("--on", "a,b", "--param", "n=1..6", "--", *gated(folder))
    eventually(lambda: targets(laptop, "--state", "running").total() == 6, "all to run")
    submitted = laptop("submit", "--on", "b,a", "--param", "n=1..6", "--after-each", "sweep:1", "echo", "{n}")
    assert "does not have" not in submitted.stderr
    places = [job["target"] for job in laptop.json("ls", "--all")]
    assert places[:6] == places[6:] and {*places} == {"a", "b"}


def test_this_machine_is_a_place_too_and_runs_the_same_files(hosts, laptop, standin, folder):
    laptop.environ |= standin.environ
    hosts.add("box")
    laptop.write("version", "old\n")
    script = f"until [ -e {folder}/gate ]; do sleep 0.05; done; cat version #{{n}}"
    jobs = laptop.sweep("--on", "local,box", "--gpus", 4, "--param", "n=1..3", "sh", "-c", script)
    laptop.write("version", "new\n")
    eventually(lambda: targets(laptop, "--state", "running") == {"local": 2, "box": 1}, "all to run")
    (folder / "gate").touch()
    assert [laptop.output(job) for job in jobs] == ["old\n"] * 3
