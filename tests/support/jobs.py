"""Jobs whose course a test decides, and the processes around them."""

import contextlib
import os

import psutil

from gpuce.testing.driver import eventually

# Notes its start as "PID SHEPHERD", and exits with the status $1 once the gate $0 is open.
GATED = 'echo $$ $PPID >> started.$GPUCE_JOB_ID; until [ -e "$0" ]; do sleep 0.1; done; exit $1'


def gated(status=0, gate="gate"):
    return "--", "sh", "-c", GATED, gate, status


def open_gate(gpuce, gate="gate"):
    gpuce.write(gate, "")


def lines(gpuce, name, count=1):
    """A file's lines, once it has this many whole ones."""

    def probe():
        path = gpuce.folder / name
        text = path.read_text() if path.exists() else ""
        return text.count("\n") >= count and text.splitlines()

    return eventually(probe, f"{count} lines in {name}")


def started(gpuce, job):
    """The program and the shepherd of a gated job, once it runs."""
    return [psutil.Process(int(pid)) for pid in lines(gpuce, f"started.{job}")[-1].split()]


def starts(gpuce, job):
    path = gpuce.folder / f"started.{job}"
    return len(path.read_text().splitlines()) if path.exists() else 0


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(*processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not any(map(alive, processes)), "the killed processes to end")


def services(gpuce, name):
    """The living processes of this driver's that are named `gpuce-NAME`, or with None all of them."""
    return [
        process
        for process in psutil.process_iter(["name"])
        if (name is None or process.info["name"] == f"gpuce-{name}")
        and _home_of(process) == str(gpuce.home)
        and alive(process)
    ]


def _home_of(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("GPUCE_HOME")
    return None


def host_folder(gpuce):
    return gpuce.home / "hosts" / os.uname().nodename


def states(gpuce, *words):
    return [job["state"] for job in gpuce.json("ls", "--all", *words)]


def cards(job):
    return [gpu["index"] for gpu in job["gpus"]]
