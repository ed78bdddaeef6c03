"""A site's rules hold for a script's directives as they do for typed options."""

import json


def script(user, directives, body="true"):
    return user.write("job.sbatch", f"#!/bin/sh\n#SBATCH {directives}\n{body}\n")


def test_limits_and_forced_options_hold_for_directives(system, ann):
    system.root.configure('[limits]\ngpus = 2\ntime = "1h"\nwaiting = 5\n[system.force]\nmem = "100M"')
    assert "allows you 2 GPUs" in ann.refusal("submit", script(ann, "--gpus=3"))
    assert "jobs of up to 1h" in ann.refusal("submit", script(ann, "-t 61"))
    assert "5 waiting jobs" in ann.refusal("submit", script(ann, "-a 0-5"))
    submitted = ann("submit", "--json", script(ann, "-G1 --time=0 --mem-per-cpu=1G -o %u.out", "id -un"))
    (job,) = json.loads(submitted.stdout)
    assert (job["request"]["time"], job["request"]["mem"]) == (3600, 100 << 20)
    assert "the site sets --mem" in submitted.stderr
    assert ann.output(job["id"]) == (ann.folder / "daemon.out").read_text() == "daemon\n"
