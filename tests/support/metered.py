"""Jobs that last until their meter has seen enough."""

from uuid import uuid4

from gpuce.testing.driver import eventually
from tests.support.jobs import gated, open_gate

OFTEN = '[meter]\ninterval = "0.1s"\n'
# Cards count as idle at any load, so that a test can set the load before the job starts.
ANY_LOAD = "[idle]\nmax_utilization = 100\n"


def waiting():
    return gated(gate=f"gate-{uuid4()}")


def let_go(gpuce, job):
    open_gate(gpuce, gpuce.show(job)["command"][3])
    return gpuce.finish(job)


def showing(gpuce, job, condition, what):
    return eventually(lambda: condition(shown := gpuce.show(job)) and shown, what)


def measured(seconds):
    def condition(job):
        return min((one["measured_seconds"] or 0 for one in job["usage"]["devices"]), default=0) >= seconds

    return condition
