"""`attach` and `forward` where a scheduler has no way in, or its way fails."""

FAILING_ENTRY = """
    enters_jobs = True
    def entry(self, shell, native_id): return ["sh", "-c", "echo steps are forbidden here >&2; exit 1"]
"""


def test_they_are_refused_by_name_even_before_the_job_runs(draft):
    gpuce = draft()
    job = gpuce.submit("--on", "draft", "--", "true")
    for command in "attach", "forward":
        assert f"job {job} is on draft, whose jobs cannot be entered" in gpuce.refusal(command, job)


def test_a_schedulers_complaint_is_passed_on(draft):
    gpuce = draft('Status("running")', FAILING_ENTRY)
    job = gpuce.submit("--on", "draft", "--", "true")
    said = gpuce("attach", "--wait", job, status=1).stderr
    assert "cannot reach the job's node: steps are forbidden here" in said
