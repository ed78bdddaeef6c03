"""What the runner does for every scheduler, with one that runs nothing and says what the test tells it to."""

import pytest

from gpuce.testing.driver import eventually

# The file `label` holds the name under which every job is listed, and `controls` gets what is done to them.
LABELLED = """
    verbs = {"cancel", "hold"}
    def submit(self, shell, batch, handover):
        open(shell.environ["HERE"] + "/label", "w").write(batch.name)
        return ["1"]
    def status(self, shell, ids):
        return {job: Status("waiting", label=open(shell.environ["HERE"] + "/label").read()) for job in ids}
    def control(self, shell, verb, ids): print(verb, *ids, file=open(shell.environ["HERE"] + "/controls", "a"))
    def forget(self, shell, ids): ids and self.control(shell, "forget", ids)
"""


def submitting(script):
    return f"    def render(self, batch): return Handover(batch.script([]), ['sh', '-c', {script!r}])"


def test_a_strangers_job_under_the_same_id_is_never_touched(draft):
    gpuce = draft(more=LABELLED)
    gpuce.environ["HERE"] = str(gpuce.folder)
    job = gpuce.submit("--on", "draft", "--", "true")
    gpuce("hold", job)
    gpuce("daemon", "stop")
    gpuce.write("label", "thesis")
    gpuce("cancel", job)
    assert gpuce.finish(job)["state"] == "cancelled"
    gpuce("daemon", "stop")
    assert (gpuce.folder / "controls").read_text() == "hold 1\n"


def test_a_hold_checks_whose_the_job_is_at_that_moment(draft):
    gpuce = draft(more=LABELLED)
    gpuce.configure('[targets.draft]\npoll_interval = "1h"\n')
    gpuce.environ["HERE"] = str(gpuce.folder)
    job = gpuce.submit("--on", "draft", "--", "true")
    gpuce.write("label", "thesis")
    assert "draft no longer lists it" in gpuce.refusal("hold", job)
    assert not (gpuce.folder / "controls").exists()


def test_a_long_refusal_arrives_whole_although_it_sounds_passing(draft):
    lines = [f"rule {number}: " + "submissions are temporarily closed " * 4 + "here" for number in range(8)]
    gpuce = draft(more=submitting("".join(f"echo {line} >&2; " for line in lines) + "exit 1"))
    refusal = gpuce.refusal("submit", "--on", "draft", "--", "true")
    assert all(line in refusal for line in lines)
    assert gpuce.json("ls", "--all") == []


def test_a_warning_reaches_the_submitter_and_stays_with_the_job(draft):
    gpuce = draft(more=submitting("echo 1; echo your hours are nearly spent >&2"))
    warning = "draft says: your hours are nearly spent"
    submitted = gpuce("submit", "--on", "draft", "--", "true")
    assert warning in submitted.stderr
    job = int(submitted.stdout)
    gpuce("daemon", "stop")
    assert warning in gpuce.show(job)["warnings"]
    gpuce("cancel", job)
    assert warning in gpuce.finish(job)["warnings"]


@pytest.mark.parametrize(("most", "sizes"), [(2, ["2", "2", "1"]), (1000, ["4", "1"])])
def test_a_sweep_goes_in_arrays_no_larger_than_the_setting_or_the_scheduler_allows(draft, most, sizes):
    arrays = """
    max_array = 4
    def submit(self, shell, batch, handover): return [f"{order['job']}/{batch.size}" for order in batch.orders]
    """
    gpuce = draft(more=arrays)
    gpuce.configure(f'[targets.draft]\npoll_interval = "0.2s"\npatience = "1s"\nmax_array = {most}\n')
    jobs = gpuce.sweep("--on", "draft", "--param", "n=1..5", "--", "echo", "{n}")
    eventually(lambda: gpuce.show(jobs[-1])["native_id"])
    expected = [size for size in sizes for _ in range(int(size))]
    assert [gpuce.show(job)["native_id"].partition("/")[2] for job in jobs] == expected


def test_an_ended_job_is_removed_although_the_first_try_fails(draft):
    forgetful = """
    def forget(self, shell, ids):
        shell("sh", "-c", 'cd "$HERE"; echo "$0" >>tries; [ $(wc -l <tries) -gt 1 ]', *ids)
    """
    gpuce = draft('Status("ended", cause="timeout")', forgetful)
    gpuce.environ["HERE"] = str(gpuce.folder)
    tries = gpuce.write("tries", "")
    assert gpuce.finish(gpuce.submit("--on", "draft", "--", "true"))["reason_code"] == "timeout"
    eventually(lambda: tries.read_text() == "1\n1\n")


def test_a_hold_or_release_from_outside_is_noticed_before_a_control(draft):
    holding = """
    verbs = {"cancel", "hold", "release"}
    def status(self, shell, ids):
        return {job: Status(open(shell.environ["HERE"] + "/listed").read()) for job in ids if job not in CANCELLED}
    def control(self, shell, verb, ids):
        open(shell.environ["HERE"] + "/listed", "w").write("held" if verb == "hold" else "waiting")
        CANCELLED.update(ids * (verb == "cancel"))
    """
    gpuce = draft(more=holding)
    gpuce.configure('[targets.draft]\npoll_interval = "1h"\n')
    gpuce.environ["HERE"] = str(gpuce.folder)
    listed = gpuce.write("listed", "waiting")
    job = gpuce.submit("--on", "draft", "--", "true")
    gpuce("why", job)
    for outside, verb, wanted in (
        ("held", "release", "waiting"),
        ("held", "hold", "held"),
        ("waiting", "hold", "held"),
    ):
        listed.write_text(outside)
        gpuce(verb, job)
        assert listed.read_text() == gpuce.show(job)["state"] == wanted


def test_a_hold_that_comes_just_after_the_start_is_refused(draft):
    late = """
    verbs = {"cancel", "hold"}
    state = ["waiting"]
    def status(self, shell, ids): return {job: Status(self.state[0]) for job in ids if job not in CANCELLED}
    def control(self, shell, verb, ids):
        self.state[0] = "running"
        CANCELLED.update(ids * (verb == "cancel"))
    """
    gpuce = draft(more=late)
    job = gpuce.submit("--on", "draft", "--", "true")
    assert "`gpuce suspend` pauses a running job" in gpuce.refusal("hold", job)
    assert gpuce.show(job)["state"] == "running"
