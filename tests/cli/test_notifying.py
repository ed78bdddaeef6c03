"""`--notify` with the real Apprise, against a server on loopback, and `--notify-command`."""

import json

import psutil
import pytest

from gpuce import Client, Refused
from gpuce.daemon.remote.notifiable import is_allowed
from gpuce.settings.remote import ServeSettings
from gpuce.testing.driver import eventually
from tests.support import jobs, system
from tests.support.listener import listening
from tests.support.service import serving

KEEP = "--notify-command", "cat >>told"


@pytest.fixture
def listener():
    with listening() as made:
        yield made


def told(gpuce, count=1):
    return list(map(json.loads, jobs.lines(gpuce, "told", count)))


def variables_are_gone(gpuce):
    """That follows the notification, so no other can come."""
    return eventually(lambda: not list(gpuce.home.rglob("context.json*")), "the variables to be deleted")


def warning_of(gpuce, job):
    return eventually(lambda: gpuce.show(job)["warnings"], "a warning")[0]


def test_a_sweep_is_told_of_once_and_its_url_is_never_shown(gpuce, listener):
    url = f"json://me:s3cret@{listener.place}/hook"
    words = "--notify", url, *KEEP, "--name", "fit", "--param", "n=1..4", "--", "test", "{n}", "!=", "3"
    shown = gpuce("submit", "--dry-run", "--json", *words).stdout
    gpuce.sweep(*words)
    ((path, message),) = eventually(lambda: listener.posts)
    assert (path, message["type"]) == ("/hook", "failure")
    assert message["title"] == "gpuce: sweep:1 (fit) has ended: 3 succeeded, 1 failed"
    assert "job 3 n=3: exited with status 1" in message["message"]
    (outcome,) = told(gpuce)
    assert (outcome["state"], outcome["counts"]) == ("failed", {"succeeded": 3, "failed": 1})
    assert [job["id"] for job in outcome["failures"]] == [3]

    shown += "".join(gpuce(*words).stdout for words in (["ls", "--json"], ["show", 1], ["why", 3, "--json"]))
    assert "s3cret" not in shown + json.dumps(outcome)
    # grep also fails if the daemon renames or removes a file under it.
    holders = gpuce.execute("grep", "-rl", "s3cret", gpuce.home, status=None).stdout.split()
    assert [path.rpartition("/")[2] for path in holders] == ["context.json"]

    gpuce("retry", 3)
    assert len(told(gpuce, 2)) == 2


def test_the_command_has_the_submitters_variables_and_folder_and_leaves_nothing(gpuce):
    command = "setsid sleep 900 & echo $! >left; echo $WORD >>told"
    job = gpuce.submit("--notify-command", command, "--", "true", env={"WORD": "1"})
    assert told(gpuce) == [1]
    variables_are_gone(gpuce)
    assert not psutil.pid_exists(int(jobs.lines(gpuce, "left")[0]))
    assert (told(gpuce), gpuce.show(job)["warnings"]) == ([1], [])


def test_a_notification_that_fails_is_a_warning(gpuce, listener):
    by_url = gpuce.submit("--notify", f"json://{listener.place}/broken", "--", "true")
    by_command = gpuce.submit("--notify-command", "echo no mailer >&2; exit 4", "--", "true")
    assert "json://... could not be reached" in warning_of(gpuce, by_url)
    assert "status 4: no mailer" in warning_of(gpuce, by_command)
    assert jobs.states(gpuce) == ["succeeded"] * 2 and len(listener.posts) == 1


@pytest.mark.parametrize("url", ["nosuch://s3cret", "s3cret", "json://", "json://s3cret\x01"])
def test_a_wrong_url_is_refused_at_once_and_not_quoted(gpuce, url):
    complaint = gpuce.refusal("submit", "--notify", url, "--", "true")
    assert "notify" in complaint and "s3cret" not in complaint


def test_it_is_sent_after_an_ending_that_no_daemon_saw_and_again_if_the_daemon_dies_sending(gpuce, listener):
    job = gpuce.submit("--notify", f"json://{listener.place}", *jobs.gated())
    jobs.started(gpuce, job)
    listener.answering.clear()
    gpuce.kill_daemon()
    jobs.open_gate(gpuce)
    eventually(lambda: listener.posts)
    gpuce.kill_daemon()
    listener.answering.set()
    gpuce("ls")
    variables_are_gone(gpuce)
    gpuce.kill_daemon()
    gpuce.output(gpuce.submit("--", "true"))
    assert [message["title"] for _, message in listener.posts] == ["gpuce: job 1 (sh) succeeded"] * 2


def test_it_is_added_to_a_running_job_and_survives_a_purge(gpuce):
    jobs.started(gpuce, job := gpuce.submit(*jobs.gated()))
    gpuce("update", job, *KEEP)
    gpuce("cancel", job)
    gpuce.finish(job)
    gpuce("purge", job)
    assert told(gpuce)[0]["summary"] == "job 1 (sh) was cancelled"


def test_a_remote_user_reaches_only_what_the_site_allows(gpuce, listener):
    with serving(gpuce) as url:
        client = Client(server=url, token=gpuce("token", "create").stdout.strip())
        with pytest.raises(Refused, match=r"notify json://\.\.\. \(it allows none"):
            client.submit(["true"], notify=f"json://{listener.place}")
        with pytest.raises(Refused, match="only for jobs from this machine"):
            client.submit(["true"], notify_command="id")
        gpuce.configure(f'[serve]\nallow_notify = ["json://{listener.place}"]\n')
        warning_of(gpuce, client.submit(["true"], notify=f"json://{listener.place}/moved").id)
    assert [path for path, _ in listener.posts] == ["/moved"]


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("ntfys://ntfy.example.org/runs", True),
        ("NTFYS://me:p%40ss@ntfy.example.org/runs?priority=high", True),
        ("slack://T1/B2/c3", True),
        ("ntfy://ntfy.example.org/runs", False),
        ("ntfys://ntfy.example.org:22/runs", False),
        ("ntfys://ntfy.example.org@other.example/runs", False),
        ("ntfys://other.example\\@ntfy.example.org/runs", False),
        ("ntfys://ntfy.example.org/runs json://other.example", False),
        ("ntfys://ntfy.example.org/runs?redirect=yes", False),
        ("slack://T1/B2/c3?template=/etc/passwd", False),
    ],
)
def test_which_urls_a_sites_patterns_allow(url, allowed):
    assert is_allowed(url, ServeSettings(allow_notify=("ntfys://ntfy.example.org", "slack://*"))) == allowed


def test_on_a_site_the_command_runs_as_its_owner_and_not_for_one_who_is_banned(folder, standin):
    with system.running(folder, "", standin.environ) as site:
        ann, bob = site.user("daemon"), site.user("bin")
        banned = bob.submit("--notify-command", "echo 0 >told", *jobs.gated())
        site.root("ban", "bin")
        site.root.finish(banned)
        ann.submit("--notify-command", "id -u >told", "--", "true")
        assert told(ann) == [1]
        site.root("purge", banned)
        assert not (bob.folder / "told").exists()


def test_a_url_is_added_to_a_running_job_and_replaced(gpuce, listener):
    jobs.started(gpuce, job := gpuce.submit(*jobs.gated()))
    for path in "old", "new":
        gpuce("update", job, "--notify", f"json://{listener.place}/{path}")
    assert "--env cannot change" in gpuce.refusal("update", job, "--env", "WORD=late")
    jobs.open_gate(gpuce)
    variables_are_gone(gpuce)
    assert [path for path, _ in listener.posts] == ["/new"]


def test_a_url_of_the_settings_own_needs_no_allowing(gpuce, listener):
    gpuce.configure(f'[defaults]\nnotify = "json://{listener.place}/mine"\n')
    with serving(gpuce) as url:
        client = Client(server=url, token=gpuce("token", "create").stdout.strip())
        client.submit(["true"])
        with pytest.raises(Refused, match="it allows none"):
            client.submit(["true"], notify=f"json://{listener.place}/other")
        assert eventually(lambda: listener.posts)[0][0] == "/mine"
