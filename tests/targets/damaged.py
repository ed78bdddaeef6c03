"""What every batch target must do after the store was damaged."""

from gpuce.testing.driver import eventually
from tests.support import damage


def assert_jobs_are_found_after_a_repair(gpuce, target, *options):
    def submit(script):
        return gpuce.submit("--on", target, *options, "--", "sh", "-c", script)

    # The store itself has this one as running.
    known = submit("echo up; sleep 8")
    gpuce.reach(known, "running")
    gpuce("drain", target)
    ended = submit("cat /proc/sys/kernel/random/uuid")
    running = submit("echo up; exec sleep 900")
    # So the store itself has these two as waiting, and all that follows is only in its log.
    gpuce("daemon", "stop")
    gpuce("undrain", target)
    printed = gpuce.output(ended)
    gpuce("wait", known)
    eventually(lambda: gpuce("logs", running).stdout == "up\n", "a live log")
    native_id = gpuce.show(running)["native_id"]
    with damage.daemon_kept_away(gpuce) as store:
        damage.lose_log(store)
        damage.zero_page(store, damage.root_page(store, "jobs_ready"))

    assert gpuce.json("repair")["held"] == 2
    gpuce("undrain", target)
    gpuce("release", "--all")
    assert (gpuce.output(ended), gpuce.show(ended)["attempts"]) == (printed, 1)
    assert gpuce.output(known) == "up\n"
    assert gpuce.reach(running, "running")["native_id"] == native_id
    gpuce("cancel", running)
    assert (gpuce.finish(running)["state"], gpuce("logs", running).stdout) == ("cancelled", "up\n")
    eventually(lambda: all(gpu["state"] == "free" for gpu in gpuce.json("gpus", "--on", target)))
