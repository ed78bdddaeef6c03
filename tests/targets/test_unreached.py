"""Which failures of a submit command mean that the scheduler was not reached, and which are a site's refusal."""

import re

import pytest

from gpuce.targets.gridengine import GridEngine
from gpuce.targets.htcondor import HTCondor
from gpuce.targets.kubernetes import Kubernetes
from gpuce.targets.lsf.common import AnyLSF
from gpuce.targets.pbs.common import PBS

CREATING = 'error when creating "script"'
UNREACHED = {
    PBS: [
        "Connection refused\nqsub: cannot connect to server head (errno=15010)",
        "Unable to communicate with head(10.0.0.1)\nqsub: cannot connect to server head (errno=111) Connection refused",
        "qsub: End of File",
        "qsub: submit error (This stream has already been closed. End of File.)",
        "qsub: Request not allowed: Server shutting down",
    ],
    AnyLSF: [
        "LSF is down. Please wait ...",
        "batch system daemon not responding ... still trying\nConnection refused by server. Job not submitted.",
        "Failed in an LSF library call: LIM is down; try later. Job not submitted.",
    ],
    GridEngine: [
        'Unable to run job: unable to send message to qmaster using port 6444 on host "head": got send error\nExiting.',
        "Unable to run job: failed receiving gdi request response for mid=1 (can't send response)",
    ],
    HTCondor: [
        "ERROR: Can't find address of local schedd",
        "ERROR: Failed to connect to local queue manager\nCEDAR:6001:Failed to connect to <127.0.0.1:9618>",
    ],
    Kubernetes: [
        "The connection to the server 127.0.0.1:6443 was refused - did you specify the right host or port?",
        "Unable to connect to the server: net/http: TLS handshake timeout",
        f'Error from server (Conflict): {CREATING}: Operation cannot be fulfilled on resourcequotas "team": '
        "the object has been modified; please apply your changes to the latest version and try again",
        f'Error from server (InternalError): {CREATING}: Internal error occurred: failed calling webhook "a.b.c"',
        f'Error from server (Forbidden): {CREATING}: jobs.batch "a" is forbidden: status unknown for quota: team',
    ],
}
SITES_WORDS = "your project is temporarily closed, as its grant timed out; cannot connect it, try again later"
REFUSED = {
    PBS: ["qsub: {}", "qsub: submit error ({})"],
    AnyLSF: [
        "{}\nRequest aborted by esub. Job not submitted.",
        "LSF is down. Please wait ...\ngpu: No such queue. Job not submitted.",
    ],
    GridEngine: ["Unable to run job: {}\nExiting."],
    HTCondor: [
        "ERROR: Failed to commit job submission into the queue.\nERROR: {}",
        "ERROR: Failed to connect to local queue manager\nAUTHENTICATE:1003:Failed to authenticate with any method",
    ],
    Kubernetes: [
        f'Error from server (ServiceUnavailable): {CREATING}: admission webhook "a.b.c" denied the request: {{}}',
        f'Error from server (Forbidden): {CREATING}: jobs.batch "a" is forbidden: {{}}',
    ],
}


@pytest.mark.parametrize("scheduler", UNREACHED)
def test_only_the_clients_own_words_leave_a_job_waiting(scheduler):
    refusals = [form.format(SITES_WORDS) for form in REFUSED[scheduler]]
    waiting = [said for said in UNREACHED[scheduler] + refusals if re.search(scheduler.transient, said, re.I)]
    assert waiting == UNREACHED[scheduler]


FULL = {
    PBS: [
        "qsub: would exceed queue generic's per-user limit of jobs in 'Q' state",
        "qsub: would exceed complex's per-user limit on resource ngpus",
        "qsub: would exceed group physics's limit on resource ncpus in complex",
        "qsub: Maximum number of jobs in 'Q' state for user ann already in complex",
        "qsub: submit error (Maximum number of jobs already in queue for user MSG=total number exceeds the limit)",
    ],
    AnyLSF: ["User <ann>: Pending job threshold reached. Job not submitted."],
    GridEngine: ["Unable to run job: job rejected: only 2 jobs are allowed per user (current job count: 2)"],
    HTCondor: ["ERROR: Failed to create proc\nNumber of submitted jobs would exceed MAX_JOBS_PER_OWNER"],
    Kubernetes: [
        f'Error from server (Forbidden): {CREATING}: jobs.batch "a" is forbidden: exceeded quota: team, requested: 1'
    ],
}


@pytest.mark.parametrize("scheduler", FULL)
def test_only_the_schedulers_own_limits_free_up(scheduler):
    words = "would exceed your grant's limit; no more jobs are allowed, as it has exceeded quota"
    refusals = [form.format(words) for form in REFUSED[scheduler]]
    assert [said for said in FULL[scheduler] + refusals if re.search(scheduler.full, said, re.I)] == FULL[
        scheduler
    ]
