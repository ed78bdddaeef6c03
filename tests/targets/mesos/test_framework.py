"""Against stand-in masters, which cut every record across HTTP chunks, and agents that really run the tasks."""

import json
import os
import signal

import pytest

from gpuce.testing.contract import TargetContract
from gpuce.testing.driver import eventually
from tests.support import system
from tests.support.marks import slow_but
from tests.targets.mesos.master import Cluster

SETTINGS = '[targets.mesos]\npoll_interval = "0.2s"\n'


@pytest.fixture
def mesos(folder):
    cluster = Cluster(folder)
    yield cluster
    cluster.close()
    assert cluster.violations == []


@pytest.fixture
def gpuce(mesos, make_driver):
    driver = make_driver({"MESOS_MASTER": mesos.masters[0]})
    driver.configure(SETTINGS)
    return driver


def once(mesos, kind, action, when=lambda body: True):
    """The action meets the first such call, before the master does. It returns whether the call is lost."""
    met = []

    def intercept(call):
        if met or call["type"] != kind or not when(call.get(kind.lower())):
            return False
        met.append(call)
        return action(call.get(kind.lower()))

    mesos.intercept = intercept
    return met


@slow_but(
    "test_a_job_leaves_its_streams_its_status_and_a_receipt",
    "test_a_running_job_outlives_the_daemon_and_is_cancelled_with_grace",
    "test_a_repeated_update_is_acknowledged_and_changes_nothing",
)
class TestMesos(TargetContract):
    target = "mesos"
    model, gpu_mem = "a100", "30G"
    runs_shepherd = shared_folder = False

    def gated(self, gpuce, *options):
        """A running job that prints `down` and exits with 3 once the file `go` exists."""
        script = 'echo up; until [ -e "$0" ]; do sleep 0.1; done; echo down; exit 3'
        return self.start(gpuce, *options, command=["sh", "-c", script, gpuce.folder / "go"])

    def assert_ran_once(self, gpuce, mesos, job):
        shown = gpuce.finish(job)
        assert (shown["exit_code"], shown["attempts"], gpuce("logs", job).stdout) == (3, 1, "up\ndown\n")
        assert len(mesos.tasks) == len(mesos.frameworks) == 1

    @pytest.mark.parametrize("content", ["[]", '{"named": {"A": 1}}', None])
    def test_a_spoilt_file_of_variables_fails_only_its_own_job(self, gpuce, content):
        """It is its owner's to change, even under the system daemon."""
        gpuce("drain", "mesos")
        spoilt = self.submit(gpuce, "--", "true")
        (variables,) = gpuce.home.glob(f"submissions/*/{spoilt}/context.json")
        variables.unlink()
        variables.write_text(content) if content else os.mkfifo(variables)
        other = self.submit(gpuce, "--", "true")
        gpuce("undrain", "mesos")
        assert [gpuce.finish(job)["state"] for job in (spoilt, other)] == ["failed", "succeeded"]

    def test_offers_go_to_the_jobs_that_they_suit_and_are_then_suppressed(self, gpuce, mesos):
        blocker = self.start(gpuce, "--gpus", 4, "--gpu-model", "k20m")
        wish = "--gpus", 3, "--constraint", "gpu_memory=5120"
        late = self.submit(gpuce, *wish, "--", "seq", 100_000)
        urgent = self.submit(gpuce, *wish, "--priority", 5, "--", "true")
        assert "3 GPUs" in gpuce.show(late)["reason"]
        eventually(lambda: any(call["type"] == "DECLINE" for call in mesos.calls))
        gpuce("cancel", blocker)
        assert gpuce.output(late).split() == [str(number) for number in range(1, 100_001)]
        assert [task.id for task in mesos.agents[1].tasks[1:]] == [
            gpuce.show(job)["native_id"] for job in (urgent, late)
        ]
        eventually(lambda: all(one.suppressed for one in mesos.frameworks.values()) and not mesos.offers)
        assert "wait for ever" in self.refusal(gpuce, "--constraint", "rack=9")

    def test_a_restart_kills_no_task_and_an_ending_is_stored_before_it_is_acknowledged(self, gpuce, mesos):
        job = self.gated(gpuce)
        gpuce("daemon", "stop")
        eventually(lambda: not any(one.stream for one in mesos.frameworks.values()))
        assert gpuce.show(job)["state"] == "running"
        pid, (task,) = gpuce.daemon_pid(), mesos.tasks

        def is_last(body):
            return task.over and body["uuid"] == task.history[-1]["uuid"]

        met = once(mesos, "ACKNOWLEDGE", lambda _: os.kill(pid, signal.SIGKILL), is_last)
        gpuce.write("go", "")
        eventually(lambda: met)
        self.assert_ran_once(gpuce, mesos, job)

    def test_a_repeated_update_is_acknowledged_and_changes_nothing(self, gpuce, mesos):
        script = "echo $GPUCE_ATTEMPT; [ $GPUCE_ATTEMPT = 2 ] && exec sleep 900"
        job = self.submit(gpuce, "--retries", 3, "--", "sh", "-c", script)
        eventually(lambda: gpuce("logs", job).stdout == "1\n2\n")
        eventually(lambda: not any(task.unacknowledged for task in mesos.tasks))
        with mesos.lock:
            mesos.calls.clear()
            repeats = [status for task in mesos.tasks for status in reversed(task.history)]
            for status in repeats:
                next(iter(mesos.frameworks.values())).send("UPDATE", status=status)
        eventually(lambda: sum(call["type"] == "ACKNOWLEDGE" for call in mesos.calls) == len(repeats))
        shown = gpuce.show(job)
        assert (shown["state"], shown["attempts"], mesos.tasks[-1].over) == ("running", 2, False)

    @pytest.mark.parametrize("fault", ["rescinded offer", "daemon killed"])
    def test_a_launch_that_never_happened_is_no_attempt(self, gpuce, mesos, fault):
        gpuce("gpus", "--on", "mesos")
        pid = gpuce.daemon_pid()

        def mishap(accept):
            if fault == "rescinded offer":
                return mesos.rescind(accept["offer_ids"][0])
            os.kill(pid, signal.SIGKILL)
            return True

        met = once(mesos, "ACCEPT", mishap)
        job = self.gated(gpuce)
        gpuce.write("go", "")
        self.assert_ran_once(gpuce, mesos, job)
        assert met

    def test_a_silent_master_makes_the_state_stale_and_delays_no_other_target(self, gpuce, mesos, standin):
        gpuce.environ |= standin.environ
        job = self.gated(gpuce)
        gpuce.configure(SETTINGS + 'request_timeout = "3s"')
        mesos.silent = True
        assert gpuce("run", "--", "echo", "local").stdout == "local\n"
        gpuce.write("go", "")
        eventually(lambda: gpuce.show(job)["stale"])
        assert gpuce.show(job)["state"] == "running"
        assert "is silent" in gpuce("submit", "--on", "mesos", "--", "true", status=1).stderr
        mesos.silent = False
        self.assert_ran_once(gpuce, mesos, job)

    def test_a_new_leader_is_followed(self, gpuce, mesos):
        job = self.gated(gpuce)
        mesos.elect(None)
        eventually(lambda: gpuce.show(job)["stale"])
        mesos.elect(1)
        eventually(lambda: not gpuce.show(job)["stale"])
        gpuce.write("go", "")
        self.assert_ran_once(gpuce, mesos, job)

    def test_a_task_whose_agent_stays_away_is_lost_and_killed_if_it_returns(self, gpuce, mesos):
        gpuce.configure(SETTINGS + 'patience = "1s"')
        job = self.start(gpuce, "--retries", 1)
        (task,) = mesos.tasks
        (framework,) = mesos.frameworks.values()
        with mesos.lock:
            task.agent.reachable = False
            framework.send("UPDATE", status=task.status("TASK_UNREACHABLE"))
        shown = gpuce.finish(job)
        assert (shown["state"], shown["attempts"]) == ("lost", 1) and "logs" in shown["warnings"][0]
        with mesos.lock:
            task.agent.reachable = True
            framework.send("UPDATE", status=task.status("TASK_RUNNING"))
        eventually(lambda: task.over)

    def test_what_an_operator_ends_is_reported(self, gpuce, mesos):
        killed, torn_down = self.start(gpuce), self.start(gpuce)
        with mesos.lock:
            next(task for task in mesos.tasks if f".{killed}." in task.id).kill()
        shown = gpuce.finish(killed)
        assert (shown["state"], shown["signal"]) == ("cancelled", 15) and "outside" in shown["reason"]
        with mesos.lock:
            mesos.remove(*mesos.frameworks.values())
        assert gpuce.finish(torn_down)["state"] == "lost"
        assert gpuce.output(self.submit(gpuce, "--", "echo", "anew")) == "anew\n"

    def test_a_time_limit_gives_grace_and_holds_with_no_daemon(self, gpuce, mesos):
        script = "trap 'echo saved; exit 0' TERM; echo up; sleep 900 & wait"
        job = self.submit(gpuce, "--time", "3s", "--grace", "60s", "--", "sh", "-c", script)
        assert (gpuce.finish(job)["reason_code"], gpuce("logs", job).stdout) == ("timeout", "up\nsaved\n")
        mesos.intercept = lambda call: call["type"] == "KILL"
        job = self.submit(gpuce, "--time", "1s", "--grace", "0s", "--", "sleep", 900)
        assert gpuce.finish(job)["reason_code"] == "timeout"

    def test_the_master_and_the_login_are_settings(self, gpuce, mesos):
        del gpuce.environ["MESOS_MASTER"]
        assert "MESOS_MASTER" in self.refusal(gpuce)
        words = "--on", "mesos", "--dry-run", "--gpus", 2, "--image", "cuda:12", "--entrypoint", "python"
        task = json.loads(gpuce("submit", *words, "--", "a b").stdout)
        assert {"name": "gpus", "type": "SCALAR", "scalar": {"value": 2}} in task["resources"]
        assert task["container"]["mesos"]["image"] == {"type": "DOCKER", "docker": {"name": "cuda:12"}}
        assert (task["command"]["value"], task["command"]["arguments"]) == ("python", ["python", "a b"])

        mesos.login = b"ann:s3cret"
        settings = SETTINGS + f'master = "{mesos.masters[1]}, {mesos.masters[0]}"\nrole = "lab"\n'
        gpuce.configure(settings)
        assert "secret_file" in gpuce("submit", "--on", "mesos", "--", "true", status=1).stderr
        secret = gpuce.write("secret", "s3cret\r\n".encode("utf-16"))
        gpuce.configure(settings + f'principal = "ann"\nsecret_file = "{secret}"')
        assert gpuce.output(self.submit(gpuce, "--", "echo", "in")) == "in\n"


@pytest.mark.slow
def test_the_system_daemon_keeps_to_its_own_master_its_limits_and_the_users_rights(folder, mesos):
    mesos.login = b"site:s3cret"
    secret = folder / "secret"
    secret.write_text("s3cret")
    secret.chmod(0o600)
    settings = SETTINGS + f'principal = "site"\nsecret_file = "{secret}"\n[limits]\ngpus = 2'
    with system.running(folder, settings, {"MESOS_MASTER": mesos.masters[0]}) as site:
        ann = site.user("daemon")
        ann.environ["MESOS_MASTER"] = "zk://not-the-sites"
        words = "--on", "mesos", "--gpus", 2, "--param", "n=1..2", "--stdout", "out{n}"
        first, second = ann.sweep(*words, "--", "sh", "-c", "echo up; exec sleep 900")
        eventually(lambda: ann("logs", first).stdout == "up\n")
        assert (ann.folder / "out1").stat().st_uid == 1
        assert (ann.show(second)["reason_code"], len(mesos.tasks)) == ("limit", 1)
        ann("cancel", first)
        ann.reach(second, "running")
