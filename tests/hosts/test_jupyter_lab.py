"""A real Jupyter server in a Slurm job, used from the laptop through a login node that forbids forwarding."""

import re
from urllib.parse import urlsplit

import pytest

from gpuce.testing.driver import eventually
from tests.hosts.test_openssh_lab import sshd_with
from tests.support import lab
from tests.support.visiting import started, use_a_shell

pytestmark = pytest.mark.lab

JUPYTER = lab.CACHE / "jupyter/bin"
# As in docs/attaching.md.
RECIPE = "exec jupyter lab --no-browser --ip 127.0.0.1 --port $GPUCE_PORT --port-retries 0"
# Given the link that Jupyter has printed, it opens the page, starts a kernel, and prints what a cell printed.
BROWSER = """
import json, sys, requests, websocket
from urllib.parse import urlsplit
link = urlsplit(sys.argv[1])
assert "JupyterLab" in requests.get(sys.argv[1]).text
kernel = requests.post(f"http://{link.netloc}/api/kernels?{link.query}").json()["id"]
channels = websocket.create_connection(f"ws://{link.netloc}/api/kernels/{kernel}/channels?{link.query}")
header = {"msg_id": "1", "session": "1", "username": "", "msg_type": "execute_request", "version": "5.3"}
cell = {"code": "import os; print(os.environ['GPUCE_JOB_ID'], os.environ['SLURM_JOB_ID'])", "silent": False}
channels.send(json.dumps({"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": cell}))
printed = ""
while not printed.endswith("\\n"):
    if (message := json.loads(channels.recv()))["content"].get("name") == "stdout":
        printed += message["content"]["text"]
print(printed)
"""


@pytest.fixture
def hosts(real_hosts_and_slurm):
    if not (JUPYTER / "jupyter-lab").exists():
        pytest.skip("needs Jupyter, which .ci/install sets up")
    with sshd_with(real_hosts_and_slurm["login"], "DisableForwarding yes"):
        yield real_hosts_and_slurm


def test_jupyter_in_a_slurm_job_answers_on_the_laptop(hosts, laptop):
    login = hosts["login"]
    refused = laptop.execute("ssh", "-W", "127.0.0.1:22", "login", status=255)
    assert "administratively prohibited" in refused.stderr or "stdio forwarding failed" in refused.stderr
    hosts.add("big", "login", on="slurm").there.configure('[targets.slurm]\npoll_interval = "1s"\n')

    variables = f"--env=PATH={JUPYTER}:/usr/bin:/bin", "--env=SHELL=/bin/sh"
    job = laptop.submit("--on", "big", *variables, "--", "sh", "-c", RECIPE)
    with started(laptop, "forward", job) as forward:
        url = forward.stdout.readline().strip()
        assert url, forward.stderr.read()
        link = eventually(
            lambda: re.search(r"http://127\S+token=\w+(?=\s)", laptop("logs", job).stderr), "its link"
        )[0]
        assert urlsplit(link).netloc == urlsplit(url).netloc
        printed = laptop.execute(JUPYTER / "python", "-c", BROWSER, link).stdout
        assert printed.split() == [str(job), login.lab.admin("squeue", "--noheader", "--format=%A").strip()]

        use_a_shell(laptop, "attach", job)
        laptop("cancel", job)
        assert forward.wait() == 0
