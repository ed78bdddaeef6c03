"""Killing a job's shepherd and guardians."""

import contextlib

import psutil


def keepers(gpuce):
    """The shepherd of a driver's one running job that has something to undo, and its guardians."""
    guardians = [
        process
        for process in psutil.process_iter(["name", "environ"])
        if process.info["name"] == "gpuce-guardian"
        and (process.info["environ"] or {}).get("GPUCE_HOME") == str(gpuce.home)
    ]
    return guardians[0].parent(), guardians


def kill_together(*processes):
    """None of them gets to see another go."""
    for process in processes:
        process.suspend()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
