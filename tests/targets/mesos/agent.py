"""A stand-in Mesos agent. It really runs tasks, as the command executor does, but with no isolation."""

import base64
import contextlib
import os
import signal
import subprocess
import threading
import time
import uuid
from collections import deque

RESOURCES = {"gpus": 4, "cpus": 16, "mem": 65536}


class Task:
    """Its updates go out one at a time: the next only when the last is acknowledged."""

    def __init__(self, agent, framework, info):
        self.agent, self.framework, self.info = agent, framework, info
        self.id = info["task_id"]["value"]
        self.state, self.over = "TASK_STAGING", False
        self.unacknowledged, self.history = deque(), []
        self.process = self._ended_by = None
        self._timers = []

    def status(self, state, **fields):
        about = {"task_id": {"value": self.id}, "agent_id": {"value": self.agent.id}}
        return {**about, "state": state, "timestamp": time.time(), **fields}

    def start(self):
        command, sandbox = self.info["command"], self.agent.sandbox(self.framework, self.id)
        sandbox.mkdir(parents=True)
        variables = {one["name"]: one["value"] for one in command.get("environment", {}).get("variables", ())}
        shell = command.get("shell", True)
        self._report("TASK_STARTING")
        with open(sandbox / "stdout", "wb") as stdout, open(sandbox / "stderr", "wb") as stderr:
            try:
                self.process = subprocess.Popen(
                    ["sh", "-c", command["value"]] if shell else command["arguments"],
                    executable="/bin/sh" if shell else command["value"],
                    env={"PATH": "/usr/bin:/bin", "MESOS_SANDBOX": str(sandbox), **variables},
                    cwd=sandbox,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                stderr.write(f"Failed to execute '{command['value']}': {error.strerror}\n".encode())
                self.over = True
                self._report("TASK_FAILED", message="Command exited with status 1")
                return
        self._report("TASK_RUNNING")
        if limit := self.info.get("max_completion_time"):
            self._after(limit["nanoseconds"] / 1e9, self._time_out)
        threading.Thread(target=self._reap, daemon=True).start()

    def kill(self):
        if not self.over and not self._ended_by:
            self._ended_by = {"state": "TASK_KILLED"}
            self.signal(signal.SIGTERM)
            grace = self.info.get("kill_policy", {}).get("grace_period", {"nanoseconds": 3e9})
            self._after(grace["nanoseconds"] / 1e9, lambda: self.signal(signal.SIGKILL))

    def signal(self, number):
        if not self.over:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def _time_out(self):
        if not self._ended_by:
            self._ended_by = {"state": "TASK_FAILED", "reason": "REASON_MAX_COMPLETION_TIME_REACHED"}
            self.signal(signal.SIGKILL)

    def _after(self, seconds, action):
        self._timers.append(threading.Timer(seconds, action))
        self._timers[-1].daemon = True
        self._timers[-1].start()

    def _reap(self):
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        with self.agent.lock:
            self.signal(signal.SIGKILL)
            self.over, code = True, self.process.wait()
            for timer in self._timers:
                timer.cancel()
            how = (
                f"exited with status {code}"
                if code >= 0
                else f"terminated with signal {signal.strsignal(-code)}"
            )
            ending = self._ended_by or {"state": "TASK_FAILED" if code else "TASK_FINISHED"}
            self._report(**ending, message=f"Command {how}")

    def _report(self, state, **fields):
        self.state = state
        update_id = base64.b64encode(uuid.uuid4().bytes).decode()
        self.history.append(self.status(state, source="SOURCE_EXECUTOR", uuid=update_id, **fields))
        self.unacknowledged.append(self.history[-1])
        if len(self.unacknowledged) == 1:
            self.agent.forward(self)


class Agent:
    def __init__(self, name, model, folder, lock, forward):
        self.id, self.hostname, self.model = f"S-{name}", name, model
        self.lock, self.forward = lock, forward
        self.reachable = True
        self.tasks = []
        self.port = None
        self._folder = folder / name

    def sandbox(self, framework, task_id):
        return self._folder / f"frameworks/{framework}/executors/{task_id}/runs/latest"

    def used(self):
        held = [one for task in self.tasks if not task.over for one in task.info["resources"]]
        return {
            name: sum(one["scalar"]["value"] for one in held if one["name"] == name) for name in RESOURCES
        }

    def listing(self):
        return {
            "id": self.id,
            "hostname": self.hostname,
            "active": True,
            "attributes": {
                "gpu_model": self.model,
                "gpu_memory": 40960.0 if self.model == "A100" else 5120.0,
            },
            "resources": RESOURCES,
            "unreserved_resources": RESOURCES,
            "reserved_resources": {},
            "used_resources": self.used(),
        }

    def answer(self, call):
        """The operator API's READ_FILE, which gives 16 pages at most."""
        if not self.reachable:
            return 503, "Agent has not finished recovery"
        if call.get("type") != "READ_FILE" or not {"path", "offset"} <= call.get("read_file", {}).keys():
            return 400, "Failed to validate agent::Call"
        path = self._folder / call["read_file"]["path"].lstrip("/")
        if not path.is_file():
            return 404, ""
        content = path.read_bytes()
        data = base64.b64encode(content[call["read_file"]["offset"] :][: 16 * 4096]).decode()
        return 200, {"type": "READ_FILE", "read_file": {"size": len(content), "data": data}}
