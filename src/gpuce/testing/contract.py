"""What every target must do. docs/plugins.md shows how to run it against a scheduler of your own.

A subclass states the facts below, and has a fixture `gpuce`: a `Driver` in which the target works.
"""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from typing import Any

from gpuce.testing.driver import Driver, Word, eventually

AWKWARD = [
    "a b",
    "",
    "$USER",
    "$(HOME)",
    "$$",
    'x"y',
    "it's",
    "{}",
    "two\nlines",
    "#SBATCH -x",
    "é",
    "\\n",
    "-n",
]
FOREVER = ["sh", "-c", "echo up; exec sleep 900"]


class TargetContract:
    # The name for `--on`, and options that every job needs there, such as `--image`.
    target: str
    options: Sequence[str] = ()
    # At least two GPUs are on one node, and no node has 64. If set, a model that it has, and a size that fits.
    model: str | None = None
    gpu_mem: str | None = None
    # CPUs and memory that one node has, if they can be asked for.
    resources: Sequence[str] = ("--cpus", "1", "--mem", "200M")
    # What a user may do there.
    verbs = frozenset({"cancel", "hold", "release"})
    runs_shepherd = True
    shared_folder = True

    def submit(self, gpuce: Driver, *words: Word, **options: Any) -> int:
        return gpuce.submit("--on", self.target, *self.options, *words, **options)

    def refusal(self, gpuce: Driver, *words: Word) -> str:
        return gpuce.refusal("submit", "--on", self.target, *self.options, *words, "--", "true")

    def start(self, gpuce: Driver, *options: Word, command: Sequence[str] = FOREVER) -> int:
        """A job that is running, and whose first line has reached its log."""
        job = self.submit(gpuce, *options, "--", *command)
        gpuce.reach(job, "running")
        eventually(lambda: gpuce("logs", job).stdout.startswith("up\n"), "a live log")
        return job

    def fill(self, gpuce: Driver) -> list[int]:
        """Jobs that run, and leave no GPU for another."""
        nodes = [device["node"] for device in gpuce.json("gpus", "--on", self.target)]
        fillers = [self.start(gpuce, "--gpus", nodes.count(node)) for node in dict.fromkeys(nodes)]
        eventually(lambda: all(one["state"] != "free" for one in gpuce.json("gpus", "--on", self.target)))
        return fillers

    def test_a_script_for_slurm_runs_with_its_directives(self, gpuce: Driver) -> None:
        body = "echo $SLURM_JOB_NAME $SLURM_ARRAY_TASK_ID $GPUCE_GPU_COUNT \"$1\" '{id} $(HOME) é'"
        script = gpuce.write(
            "job.sbatch", f"#!/bin/sh\n#SBATCH -J fit -a 0,7 -n 1 --gres=gpu:2 -t 5\n{body}\n"
        )
        jobs = gpuce.sweep("--on", self.target, *self.options, script, "a b")
        script.unlink()
        assert [gpuce.output(job) for job in jobs] == [f"fit {n} 2 a b {{id}} $(HOME) é\n" for n in (0, 7)]

    def test_a_job_leaves_its_streams_its_status_and_a_receipt(self, gpuce: Driver) -> None:
        script = "echo out $GPUCE_JOB_ID $GPUCE_GPU_COUNT; echo err >&2; sleep 1; exit 3"
        job = self.submit(gpuce, "--gpus", 2, *self.resources, "--time", "5m", "--", "sh", "-c", script)
        gpuce("wait", job, status=1)
        shown, logs = gpuce.show(job), gpuce("logs", job)
        assert (shown["state"], shown["exit_code"], shown["attempts"]) == ("failed", 3, 1), shown
        assert shown["target"] == self.target and shown["node"] and len(shown["gpus"]) == 2
        assert shown["started_at"] <= shown["ended_at"] and shown["usage"]["gpu_seconds"] > 0
        assert f"out {job} 2\n" in logs.stdout
        # A pod has one log for both streams.
        assert "err\n" in (logs.stderr if self.runs_shepherd else logs.stdout + logs.stderr)

    def test_text_stays_text(self, gpuce: Driver) -> None:
        name = "9 lives; $(touch x) `id` 'é\"\n#PBS -q no"
        words = [*AWKWARD, "\udcff\udcfe"] if self.runs_shepherd else AWKWARD
        value = " $HOME, a=b 'c' \"d\"\n$(id)"
        script = 'printf "[%s]" "$@" "$NAMED"'
        job = self.submit(
            gpuce, "--name", name, "--env", f"NAMED={value}", "--", "sh", "-c", script, "sh", *words
        )
        assert gpuce.output(job) == "".join(f"[{word}]" for word in [*words, value])
        assert gpuce.show(job)["name"] == name
        if not self.runs_shepherd:
            assert "UTF-8" in gpuce.refusal(
                "submit", "--on", self.target, *self.options, "--", "echo", "\udcff"
            )

    def test_the_environment_is_inherited_only_through_a_shared_folder(self, gpuce: Driver) -> None:
        environ = {"EXPORTED": "s3cret", "CUDA_DEVICE_ORDER": "outer"}
        script = 'echo "${EXPORTED:-absent}"; [ "$CUDA_DEVICE_ORDER" != outer ] && pwd'
        job = self.submit(gpuce, "--", "sh", "-c", script, env=environ)
        lines = gpuce.output(job).splitlines()
        inherits = self.runs_shepherd and self.shared_folder
        assert lines[0] == ("s3cret" if inherits else "absent")
        assert not inherits or lines[1] == str(gpuce.folder)
        holders = gpuce.execute("grep", "-rl", "s3cret", gpuce.home, status=None).stdout.splitlines()
        assert {path.rpartition("/")[2] for path in holders} <= {"context.json", f"{job}.stdout"}

    def test_a_sweep_and_what_depends_on_it(self, gpuce: Driver) -> None:
        sweep = ["--param", "n=1..3", "--max-running", "2", "--", "sh", "-c", "echo {n}; [ {n} != 2 ]"]
        jobs = gpuce.sweep("--on", self.target, *self.options, *sweep)
        needs_first = self.submit(gpuce, "--gpus", 0, "--after", jobs[0], "--", "echo", "next")
        needs_all = self.submit(gpuce, "--after", f"sweep:{jobs[0]}", "--", "true")
        assert [gpuce.finish(job)["state"] for job in jobs] == ["succeeded", "failed", "succeeded"]
        assert [gpuce("logs", job).stdout for job in jobs] == ["1\n", "2\n", "3\n"]
        assert gpuce.output(needs_first) == "next\n"
        assert gpuce.finish(needs_all)["reason_code"] == "dependency"

    def test_lines_share_a_log_and_get_their_variables_filled_in(self, gpuce: Driver) -> None:
        gpuce.write("vars", "WORD=job$GPUCE_JOB_ID")
        gpuce.write("lines", "echo \\\n  $WORD\n(sleep 1; echo $WORD) &\n")
        log = gpuce.write("log", "an older run\n", 0o666)
        words = "--env-file", "vars", "--stdout", "log", "--commands", "lines"
        jobs = gpuce.sweep("--on", self.target, *self.options, "--wait", *words)
        assert sorted(log.read_text().split()) == sorted(f"job{job}" for job in jobs)

    def test_retries_keep_the_id_and_append_the_logs(self, gpuce: Driver) -> None:
        job = self.submit(
            gpuce, "--retries", 1, "--", "sh", "-c", "echo $GPUCE_ATTEMPT; [ $GPUCE_ATTEMPT = 2 ]"
        )
        assert gpuce.output(job) == "1\n2\n"
        assert gpuce.show(job)["attempts"] == 2

    def test_a_time_limit_ends_the_job(self, gpuce: Driver) -> None:
        shown = gpuce.finish(self.submit(gpuce, "--time", "4s", "--", *FOREVER))
        assert (shown["state"], shown["reason_code"]) == ("failed", "timeout"), shown

    def test_a_failed_job_has_its_result_and_a_bad_result_is_a_warning(self, gpuce: Driver) -> None:
        script = 'touch "$GPUCE_DONE" && echo "$0" >"$GPUCE_RESULT" && exit $1'
        good = self.submit(gpuce, "--", "sh", "-c", script, '{"loss": NaN, "é": [0.5]}', 3)
        bad = self.submit(gpuce, "--", "sh", "-c", script, "0.5", 0)
        shown = gpuce.finish(good)
        assert (shown["exit_code"], shown["result"]) == (3, {"loss": None, "é": [0.5]}), shown
        shown = gpuce.finish(bad)
        assert (shown["state"], shown["result"]) == ("succeeded", None), shown
        assert any("not a JSON object" in warning for warning in shown["warnings"]), shown

    def test_a_job_is_resumed_until_it_is_done(self, gpuce: Driver) -> None:
        if self.runs_shepherd:
            # It sends its warning to its shepherd, as a scheduler may, and so need not wait for it.
            options = "--time", "1h", "--signal", "USR1@1s"
            first = 'trap "exit 0" USR1; kill -USR1 $PPID; while :; do sleep 0.1; done'
        else:
            options, first = ("--time", "8s", "--grace", "0s"), "exec sleep 900"
        last = 'echo "{\\"deadline\\": ${GPUCE_DEADLINE:-null}}" >"$GPUCE_RESULT"; touch "$GPUCE_DONE"'
        script = f"if [ $GPUCE_ATTEMPT = 1 ]; then {first}; fi; {last}"
        began = time.time()
        shown = gpuce.finish(self.submit(gpuce, "--resume-on", "timeout", *options, "--", "sh", "-c", script))
        assert shown["state"] == "succeeded" and shown["attempts"] > 1, shown
        if self.runs_shepherd:
            # Schedulers count whole seconds.
            assert began - 2 < shown["result"]["deadline"] - 3600 < time.time()

    def test_a_running_job_outlives_the_daemon_and_is_cancelled_with_grace(self, gpuce: Driver) -> None:
        script = "trap 'echo saved; exit 0' TERM; echo up; sleep 900 & wait"
        job = self.start(gpuce, command=["sh", "-c", script])
        gpuce.kill_daemon()
        assert gpuce.show(job)["state"] == "running"
        gpuce("cancel", job)
        shown = gpuce.finish(job)
        assert (shown["state"], shown["attempts"]) == ("cancelled", 1), shown
        assert not (self.runs_shepherd and self.shared_folder) or "saved" in gpuce("logs", job).stdout

    def test_a_waiting_job_has_a_reason_and_can_be_held_and_cancelled(self, gpuce: Driver) -> None:
        fillers = self.fill(gpuce)
        held, dropped = (self.submit(gpuce, "--", "echo", "ran") for _ in range(2))
        waiting = gpuce.json("why", held)
        assert waiting["state"] == "waiting" and waiting["reason"]
        gpuce("cancel", dropped)
        assert (gpuce.finish(dropped)["state"], gpuce("logs", dropped).stdout) == ("cancelled", "")
        if "hold" in self.verbs:
            gpuce("hold", held)
        gpuce("cancel", *fillers)
        if "hold" in self.verbs:
            # A later job overtakes it, so it has had its chance to start.
            assert gpuce.output(self.submit(gpuce, "--", "true")) == ""
            assert gpuce.show(held)["state"] == "held"
            gpuce("release", held)
        assert gpuce.output(held) == "ran\n"

    def test_a_waiting_job_is_changed_and_keeps_its_id_and_its_dependants(self, gpuce: Driver) -> None:
        fillers = self.fill(gpuce)
        script = "echo {n} $GPUCE_GPU_COUNT $GPUCE_ATTEMPT ${WORD:-as before}"
        jobs = gpuce.sweep("--on", self.target, *self.options, "--param", "n=1..3", "--", "sh", "-c", script)
        dependant = self.submit(gpuce, "--gpus", 0, "--after", jobs[1], "--", "echo", "next")
        assert "64" in gpuce.refusal("update", jobs[1], "--gpus", 64)
        assert "has started" in gpuce.refusal("update", fillers[0], "--env", "WORD=late")
        if "hold" in self.verbs:
            gpuce("hold", jobs[2])
        gpuce("update", jobs[1], jobs[2], "--gpus", 2, "--env", "WORD=changed")
        if "hold" in self.verbs:
            assert gpuce.show(jobs[2])["state"] == "held"
            gpuce("release", jobs[2])
        gpuce("cancel", *fillers)
        assert [gpuce.output(job) for job in jobs] == [
            "1 1 1 as before\n",
            "2 2 1 changed\n",
            "3 2 1 changed\n",
        ]
        assert gpuce.output(dependant) == "next\n"

    def test_a_running_jobs_time_limit_is_lowered_or_that_is_refused(self, gpuce: Driver) -> None:
        job = self.start(gpuce, "--time", "1h")
        for seconds in 5, 10, 20, 40, 80:
            if (
                "has run for"
                not in (updated := gpuce("update", job, "--time", f"{seconds}s", status=None)).stderr
            ):
                break
        if updated.returncode:
            assert "cannot change the time limit" in updated.stderr, updated.stderr
            assert gpuce.show(job)["request"]["time"] == 3600
        else:
            assert gpuce.finish(job)["reason_code"] == "timeout"

    def test_a_failed_job_is_retried_with_other_options(self, gpuce: Driver) -> None:
        job = self.submit(gpuce, "--", "sh", "-c", "echo $GPUCE_GPU_COUNT; [ $GPUCE_GPU_COUNT = 2 ]")
        assert gpuce.finish(job)["state"] == "failed"
        gpuce("retry", job, "--gpus", 2)
        assert gpuce.output(job) == "1\n2\n"

    def test_suspending_works_or_is_refused(self, gpuce: Driver) -> None:
        job = self.start(gpuce)
        if "suspend" in self.verbs:
            gpuce("suspend", job)
            gpuce.reach(job, "suspended")
            gpuce("resume", job)
        else:
            assert "suspend" in gpuce.refusal("suspend", job)
        gpuce.reach(job, "running")

    def test_run_streams_the_output_and_passes_on_the_status(self, gpuce: Driver) -> None:
        run = ["run", "--on", self.target, *self.options, "--"]
        assert gpuce(*run, "sh", "-c", "echo hello; exit 7", status=7).stdout == "hello\n"
        if self.runs_shepherd:
            assert "no-such-program" in gpuce(*run, "no-such-program", status=127).stderr

    def test_a_request_is_met_or_refused_at_once(self, gpuce: Driver) -> None:
        assert "64" in self.refusal(gpuce, "--gpus", 64)
        assert self.refusal(gpuce, "--gpu-model", "nosuch9000")
        assert self.refusal(gpuce, "--gpu-mem", "900G")
        assert self.refusal(gpuce, "--cpus", 9000)
        assert gpuce.json("ls", "--all") == []
        wishes = {"--gpu-model": self.model, "--gpu-mem": self.gpu_mem}
        words = [word for flag, value in wishes.items() if value for word in (flag, value)]
        assert gpuce.output(self.submit(gpuce, *words, "--", "echo", "met")) == "met\n"

    def test_dry_run_and_doctor_start_nothing(self, gpuce: Driver) -> None:
        dry_run = [
            "submit",
            "--on",
            self.target,
            *self.options,
            "--dry-run",
            "--env",
            "TOKEN=s3cret",
            "--gpus",
            "2",
        ]
        text = gpuce(*dry_run, "--", "true").stdout
        assert "2" in text and "s3cret" not in text
        assert not [one for one in gpuce.json("doctor", "--on", self.target) if one["status"] == "fault"]
        assert gpuce.json("ls", "--all") == []

    def test_a_probe_runs_and_leaves_nothing(self, gpuce: Driver) -> None:
        findings = gpuce.json("doctor", "--on", self.target, "--probe", *self.options)
        statuses = {one["check"]: one["status"] for one in findings}
        assert statuses["probe"] == "ok" and (statuses.get("python") == "ok") == self.runs_shepherd
        assert gpuce.json("ls", "--all") == [] and not list(gpuce.folder.glob(".gpuce-probe*"))


class SchedulerContract(TargetContract):
    """More for a `Scheduler`: its commands are made to fail, by wrappers on the PATH."""

    # A program, and a shell pattern for those of its argument lists that submit, or that ask for status.
    submit_command: tuple[str, str]
    status_command: tuple[str, str]
    # Options that gpuce lets through and the scheduler refuses, and some of the words that it does so in.
    refused: tuple[Sequence[str], str]

    def cancel_outside(self, gpuce: Driver, native_id: str) -> None:
        """Cancels a job with the scheduler's own command. A subclass must say how."""
        raise AssertionError(f"{type(self).__name__} must define cancel_outside")

    def wrap(self, gpuce: Driver, command: tuple[str, str], script: str) -> dict[str, str]:
        """Variables under which `script` runs in place of the command. There, `real` runs the command."""
        program, pattern = command
        real, path = gpuce.execute("sh", "-c", f'command -v {program}; echo "$PATH"').stdout.splitlines()
        (gpuce.folder / "wrappers").mkdir(exist_ok=True)
        lines = [
            "#!/bin/sh",
            f"here={shlex.quote(str(gpuce.folder))}",
            f'real() {{ {shlex.quote(real)} "$@"; }}',
        ]
        lines += [f'case "$*" in {pattern}) ;; *) exec {shlex.quote(real)} "$@" ;; esac', script]
        gpuce.write(f"wrappers/{program}", "\n".join(lines) + "\n", 0o755)
        return {"PATH": f"{gpuce.folder}/wrappers:{path}"}

    def _runs_once_despite(self, gpuce: Driver, mishap: str) -> None:
        """The mishap befalls the first call only. In it, `submit` hands the job over."""
        script = f"""
            submit() {{ real "$@" >"$here/reply" && echo accepted >>"$here/accepted"; }}
            if mkdir "$here/once" 2>/dev/null; then {mishap}; fi
            submit "$@" && cat "$here/reply"
        """
        job = self.submit(gpuce, "--", "echo", "ran", env=self.wrap(gpuce, self.submit_command, script))
        assert gpuce.output(job) == "ran\n"
        assert (gpuce.folder / "accepted").read_text() == "accepted\n"
        assert [(one["id"], one["attempts"]) for one in gpuce.json("ls", "--all")] == [(job, 1)]

    def test_a_job_accepted_without_an_answer_is_found(self, gpuce: Driver) -> None:
        self._runs_once_despite(gpuce, 'submit "$@"; echo "Socket timed out" >&2; exit 1')

    def test_a_daemon_killed_before_the_handover_hands_over_again(self, gpuce: Driver) -> None:
        self._runs_once_despite(gpuce, "kill -KILL $PPID; exit 1")

    def test_a_submit_command_that_outlives_its_daemon_is_waited_for(self, gpuce: Driver) -> None:
        self._runs_once_despite(gpuce, 'kill -KILL $PPID; sleep 6; submit "$@"; exit 0')

    def test_a_refusal_is_in_the_schedulers_words_and_leaves_no_job(self, gpuce: Driver) -> None:
        options, words = self.refused
        assert words in self.refusal(gpuce, *options)
        assert gpuce.json("ls", "--all") == []

    def test_a_status_that_fails_or_is_garbled_makes_the_state_stale(self, gpuce: Driver) -> None:
        script = '[ -e "$here/mishap" ] && exec sh "$here/mishap"; real "$@"'
        gpuce.environ |= self.wrap(gpuce, self.status_command, script)
        job = self.start(gpuce)
        for mishap in "echo cannot connect >&2; exit 1", "echo Scheduled maintenance tonight":
            gpuce.write("mishap", mishap)
            eventually(lambda: gpuce.show(job)["stale"], "the state to become stale")
            assert gpuce.show(job)["state"] == "running"
            (gpuce.folder / "mishap").unlink()
            eventually(lambda: not gpuce.show(job)["stale"], "the state to be fresh again")
        assert gpuce.show(job)["state"] == "running"

    def test_a_job_cancelled_outside_gpuce_ends_so(self, gpuce: Driver) -> None:
        job = self.start(gpuce)
        self.cancel_outside(gpuce, gpuce.show(job)["native_id"])
        shown = gpuce.finish(job)
        assert shown["state"] == "cancelled" and "outside" in shown["reason"], shown
