"""A private queue's service, when some of its targets are hosts."""

from tests.support.service import Issuer, serving
from tests.support.travel import files_in, write


def test_a_remote_job_runs_on_a_host_and_its_outputs_are_fetched(hosts, laptop, make_driver, folder):
    box = hosts.add("box")
    with serving(laptop) as url:
        user = make_driver({"GPUCE_SERVER": url, "BEARER_TOKEN": laptop("token", "create").stdout.strip()})
        write(user.folder, {"in": "sent"})
        words = "--on", "box", "--input", "in", "--output", "out", "--stdout", "log"
        job = user.submit(*words, "--", "sh", "-c", "echo $HOME; cp in out")
        assert user.output(job) == f"{box.home}\n"
        user("output", job)
        assert files_in(user.folder / f"job-{job}") == {"out": "sent"}
        assert len(user.json("gpus", "--on", "box")) == 4
        assert user.output(user.submit("--gpus", 0, "echo", "here")) == "here\n"

        laptop.configure(laptop.settings.read_text() + Issuer(folder).settings('account = "nobody"'))
        assert "does not offer the target 'box'" in user.refusal("submit", "--on", "local,box", "true")
