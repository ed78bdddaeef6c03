"""Killing a job's shepherd and guardians."""

import contextlib

import psutil


def keepers(gpuce):
    """The shepherd of a driver's one running job that has something to undo, and its guardians."""
    guardians = [
        process
        for process in psutil.process_iter(["name", "environ", "cwd"])
        if process.info["name"] == "gpuce-guardian"
        # On a batch node it is in a folder of the job's, and has the scheduler's variables.
        and f"{gpuce.home}/" in f"{(process.info['environ'] or {}).get('GPUCE_HOME')}/ {process.info['cwd']}"
    ]
    return guardians[0].parent(), guardians


def kill_together(*processes):
    """None of them gets to see another go."""
    for process in processes:
        process.suspend()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
