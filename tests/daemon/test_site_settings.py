"""A fault in the site's settings, with the site's file in its real place, in a mount namespace."""

import json
import subprocess

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import system as systems

GOOD = """
[site]
name = "GOOD-SITE"
[defaults]
env = ["FROM_SITE=default"]
[limits]
gpus = 2
[system]
admins = ["sys"]
[system.force]
priority = 7
"""
TELL = "--", "printenv", "FROM_SITE"


@pytest.fixture
def site_file(folder):
    """The file that is /etc/gpuce/config.toml, and the prefix that enters where it is."""
    needs.root()
    needs.programs("unshare", "nsenter", "mount")
    for name in "upper/gpuce", "work", "site":
        (folder / name).mkdir(parents=True)
    script = f"""
        mount -t tmpfs tmpfs {folder}/upper; mkdir -p {folder}/upper/etc/gpuce {folder}/upper/work
        mount -t overlay overlay -o lowerdir=/etc,upperdir={folder}/upper/etc,workdir={folder}/upper/work /etc
        mount --bind {folder}/site /etc/gpuce; echo ready; exec cat
    """
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-ec", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as keeper:
        assert keeper.stdout.readline()
        (path := folder / "site/config.toml").write_text(GOOD)
        yield path, ["nsenter", f"--mount=/proc/{keeper.pid}/ns/mnt"]


@pytest.fixture
def system(folder, standin, site_file):
    with systems.running(folder, environ=standin.environ, prefix=site_file[1]) as running:
        yield running


def assert_good_settings_hold(user):
    job = user.submit("--priority", "1", *TELL)
    assert (user.output(job), user.show(job)["priority"]) == ("default\n", 7)
    assert "allows you 2 GPUs" in user.refusal("submit", "--gpus", "3", "--", "true")


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (GOOD.replace("gpus", "gups"), "unknown setting limits.gups"),
        (GOOD + "[targets.slurm]\npoll_intervall = '1s'", "unknown setting targets.slurm.poll_intervall"),
        (GOOD.replace("[defaults]", "[defaults]\non = 'slrum'"), "unknown target 'slrum'"),
        (None, "config.toml is missing"),
    ],
    ids=["key", "target's key", "default target", "no file"],
)
def test_the_last_good_settings_hold_and_the_administrator_is_told(system, site_file, faulty, cause):
    path, ann, admin = site_file[0], system.user("daemon"), system.user("sys")
    path.unlink() if faulty is None else path.write_text(faulty)
    eventually(lambda: cause in (system.folder / "system.log").read_text(), "the log to name it, unasked")
    system.stop("KILL")
    system.start()
    assert_good_settings_hold(ann)
    assert ann("ls").stderr == ""
    assert admin("ls", "--all").stderr.count(cause) == 1
    assert cause in admin("doctor", status=1).stdout
    assert cause not in ann("doctor", status=None).stdout

    path.write_text(GOOD.replace("gpus = 2", "gpus = 3"))
    assert admin("ls").stderr == ""
    ann("submit", "--dry-run", "--gpus", "3", "--", "true")


def test_private_queues_and_commands_that_read_the_file_go_on(system, site_file, make_driver, standin):
    path, prefix = site_file
    path.write_text(GOOD.replace("gpus", "gups"))
    # It has never seen the good file.
    private = make_driver(standin.environ | {"GPUCE_SYSTEM": str(system.state)}, prefix + needs.as_user(2))
    assert_good_settings_hold(private)
    private.configure("[defaults]\ngups = 1")
    assert "user0/config.toml" in private.refusal("submit", "--", "true")

    published = system.root("glue", "--json", env={"GPUCE_CONFIG": "/etc/gpuce/config.toml"})
    assert "GOOD-SITE" in json.dumps(json.loads(published.stdout)) and "limits.gups" in published.stderr
    system.root("submit", "--dry-run", "--", "true", env={"GPUCE_CONFIG": "/etc/gpuce/config.toml"})


def test_a_private_queue_keeps_the_sites_last_good_settings_by_itself(site_file, make_driver, standin):
    path, prefix = site_file
    private = make_driver(standin.environ, prefix + needs.as_user(2))
    private("gpus")
    private("daemon", "stop")
    path.write_text("[limits")
    assert_good_settings_hold(private)
    assert "last good settings" in private("doctor", status=1).stdout


def test_the_copy_for_others_is_as_private_as_the_sites_file(system, site_file):
    copy = system.state / "good-settings.json"
    assert copy.stat().st_mode & 0o777 == 0o644
    site_file[0].chmod(0o600)
    system.root("ls")
    assert copy.stat().st_mode & 0o777 == 0o600


def test_a_daemon_that_never_had_good_settings_does_not_start(folder, site_file):
    site_file[0].write_text(GOOD.replace("gpus", "gups"))
    system = systems.System(folder, prefix=site_file[1])
    said = system.root.refusal("daemon", "system")
    assert "limits.gups" in said and "cannot start" in said
