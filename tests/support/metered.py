"""A job that lasts until the test lets it go, and whose stand-in readings are known."""

from gpuce.testing.driver import eventually

OFTEN = '[meter]\ninterval = "0.1s"\n'
WAIT = ["sh", "-c", 'echo $$ >"pid$GPUCE_JOB_ID"; until [ -e "go$GPUCE_JOB_ID" ]; do sleep 0.1; done']


def pid_of(gpuce, job):
    path = gpuce.folder / f"pid{job}"
    return int(eventually(lambda: path.exists() and path.read_text(), "the job to start"))


def let_go(gpuce, job):
    gpuce.write(f"go{job}", "")
    return gpuce.finish(job)


def showing(gpuce, job, condition, what):
    return eventually(lambda: condition(shown := gpuce.show(job)) and shown, what)
