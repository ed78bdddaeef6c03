"""A job on several of Slurm's nodes, from a laptop that reaches the login node by SSH."""

import pytest

pytestmark = pytest.mark.lab


def test_every_nodes_output_and_cards_and_the_first_failure_come_back(real_hosts_and_slurm):
    login = real_hosts_and_slurm.add("big", "login", on="slurm")
    login.there.configure('[targets.slurm]\npoll_interval = "1s"\n')
    laptop = real_hosts_and_slurm.laptop
    line = 'echo "rank $NODE_RANK"; [ $NODE_RANK = 0 ] && touch up && exec sleep 900'
    line += "; until [ -e up ]; do sleep 0.1; done; exit 7"
    job = laptop.submit("--on", "big", "--nodes", 2, "--each-node", "--", "sh", "-c", line)
    shown = laptop.finish(job)
    assert shown["reason"] == "exited with status 7 on n2"
    assert sorted(laptop("logs", job).stdout.splitlines()) == ["[n2] rank 1", "rank 0"]
    assert [gpu["node"] for gpu in shown["gpus"]] == ["n1", "n2"]
    assert shown["usage"]["gpu_seconds"] == pytest.approx(
        2 * shown["usage"]["devices"][0]["seconds"], abs=1e-5
    )
