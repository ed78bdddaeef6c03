"""Stand-in Mesos masters on loopback, with the rules of Mesos 1.11's v1 scheduler API.

Whatever a real master would reject is rejected, and recorded in `violations`.
"""

import base64
import itertools
import queue
import signal
import threading
import time
import uuid

from tests.targets.mesos.agent import RESOURCES, Agent, Task
from tests.targets.mesos.server import HEARTBEAT, serve

# The fields that a call must have. Mesos ignores unknown ones, so a misspelt one shows up as missing.
REQUIRED = {
    "ACCEPT": {"offer_ids", "operations"},
    "DECLINE": {"offer_ids"},
    "KILL": {"task_id"},
    "ACKNOWLEDGE": {"agent_id", "task_id", "uuid"},
    "RECONCILE": {"tasks"},
    "REVIVE": set(),
    "SUPPRESS": set(),
}


class Framework:
    def __init__(self, name):
        self.id, self.info, self.stream, self.stream_id = name, None, None, None
        self.suppressed = False
        self.filters = {}

    def can(self, capability):
        return {"type": capability} in self.info.get("capabilities", ())

    def send(self, kind, **body):
        if self.stream:
            self.stream.put({"type": kind, **({kind.lower(): body} if body else {})})


class Cluster:
    """Two masters, of which one leads, and two agents. Tests change the public attributes to cause faults."""

    def __init__(self, folder):
        self.lock = threading.RLock()
        self.leader, self.silent, self.login = 0, False, None
        # Called with each call before it is acted on. If it returns True, the call is dropped after its 202.
        self.intercept = lambda call: False
        self.violations, self.calls = [], []
        self.frameworks, self.offers = {}, {}
        self.agents = [
            Agent(*pair, folder, self.lock, self._forward) for pair in [("n1", "A100"), ("n2", "K20m")]
        ]
        self._numbers = itertools.count()
        self._stopped = threading.Event()
        self._servers = [serve(self, role) for role in (0, 1, *self.agents)]
        self.masters = [f"127.0.0.1:{server.server_port}" for server in self._servers[:2]]
        for agent, server in zip(self.agents, self._servers[2:], strict=True):
            agent.port = server.server_port
        threading.Thread(target=self._allocate, daemon=True).start()

    @property
    def tasks(self):
        return [task for agent in self.agents for task in agent.tasks]

    def close(self):
        self._stopped.set()
        with self.lock:
            for framework in list(self.frameworks.values()):
                self.remove(framework)
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def elect(self, leader):
        with self.lock:
            self.leader = leader
            for framework in list(self.frameworks.values()):
                self.disconnect(framework)

    def disconnect(self, framework):
        if framework.stream:
            framework.stream.put(None)
        framework.stream = None
        self.offers = {name: offer for name, offer in self.offers.items() if offer[0] is not framework}
        if not framework.info.get("failover_timeout"):
            self.remove(framework)

    def remove(self, framework):
        self.frameworks.pop(framework.id, None)
        if framework.stream:
            self.disconnect(framework)
        for task in self.tasks:
            if task.framework == framework.id:
                task.signal(signal.SIGKILL)

    def rescind(self, offer_id):
        self.offers.pop(offer_id["value"])[0].send("RESCIND", offer_id=offer_id)

    def answer(self, master, path, headers, call):
        if self.login and headers["Authorization"] != f"Basic {base64.b64encode(self.login).decode()}":
            return 401, ""
        if master != self.leader:
            return (
                (503, "No leader elected")
                if self.leader is None
                else (307, f"//{self.masters[self.leader]}{path}")
            )
        if (path, call) == ("/slaves", None):
            return 200, {"slaves": [agent.listing() for agent in self.agents if agent.reachable]}
        if path != "/api/v1/scheduler" or call is None:
            return self._violation(404, path)
        if headers["Content-Type"] != "application/json":
            return self._violation(415, "Expecting 'Content-Type' of application/json")
        kind = call.get("type")
        if kind == "SUBSCRIBE":
            return self._subscribe(headers, call)
        if kind not in REQUIRED or not REQUIRED[kind] <= call.get(kind.lower(), {}).keys():
            return self._violation(400, f"Failed to validate scheduler::Call: {call}")
        if "framework_id" not in call or "Mesos-Stream-Id" not in headers:
            return self._violation(400, "Expecting 'framework_id' and the 'Mesos-Stream-Id' header")
        if not (framework := self.frameworks.get(call["framework_id"]["value"])):
            return 400, "Framework cannot be found"
        if not framework.stream:
            return 403, "Framework is not subscribed"
        if headers["Mesos-Stream-Id"] != framework.stream_id:
            return 400, "The stream ID included in this request didn't match"
        self.calls.append(call)
        if not self.intercept(call):
            getattr(self, f"_{kind.lower()}")(framework, call.get(kind.lower()))
        return 202, ""

    def _violation(self, status, message):
        self.violations.append(message)
        return status, message

    def _subscribe(self, headers, call):
        info = call["subscribe"]["framework_info"]
        if "Mesos-Stream-Id" in headers:
            return self._violation(400, "Subscribe calls should not include the 'Mesos-Stream-Id' header")
        if call.get("framework_id") != info.get("id") or not {"user", "name"} <= info.keys():
            return self._violation(400, "'framework_id' differs from 'subscribe.framework_info.id'")
        if ("roles" in info) != ({"type": "MULTI_ROLE"} in info.get("capabilities", ())):
            return self._violation(400, "'FrameworkInfo.roles' goes with the MULTI_ROLE capability")
        name = info["id"]["value"] if "id" in info else f"F{next(self._numbers)}"
        framework = self.frameworks.get(name) or Framework(name)
        if framework.stream:
            framework.send("ERROR", message="Framework failed over")
            self.disconnect(framework)
        framework.info, framework.stream, framework.stream_id = info, queue.Queue(), str(uuid.uuid4())
        if "id" in info and name not in self.frameworks:
            framework.send("ERROR", message="Framework has been removed")
            framework.stream.put(None)
            return 200, framework
        self.frameworks[name] = framework
        framework.suppressed, framework.filters = False, {}
        framework.send("SUBSCRIBED", framework_id={"value": name}, heartbeat_interval_seconds=HEARTBEAT)
        framework.send("FUTURE_EVENT", unheard_of=True)
        for task in self.tasks:
            self._forward(task)
        return 200, framework

    def _allocate(self):
        while not self._stopped.wait(0.1):
            with self.lock:
                for framework, agent in itertools.product(self.frameworks.values(), self.agents):
                    free = {name: RESOURCES[name] - used for name, used in agent.used().items()}
                    until, refused = framework.filters.get(agent.id, (0, {}))
                    filtered = time.monotonic() < until and all(free[name] <= refused[name] for name in free)
                    offered = any(offer[1] is agent for offer in self.offers.values())
                    wants = framework.stream and framework.can("GPU_RESOURCES") and not framework.suppressed
                    if wants and agent.reachable and not (filtered or offered):
                        self._offer(framework, agent, free)

    def _offer(self, framework, agent, free):
        name, allocation = f"O{next(self._numbers)}", {"role": framework.info["roles"][0]}
        self.offers[name] = framework, agent, free
        common = {"type": "SCALAR", "role": "*", "allocation_info": allocation}
        attributes = agent.listing()["attributes"]
        offer = {
            "id": {"value": name},
            "framework_id": {"value": framework.id},
            "agent_id": {"value": agent.id},
            "hostname": agent.hostname,
            "url": {
                "scheme": "http",
                "address": {"ip": "127.0.0.1", "port": agent.port},
                "path": "/slave(1)",
            },
            "attributes": [
                {"name": "gpu_model", "type": "TEXT", "text": {"value": attributes["gpu_model"]}},
                {"name": "gpu_memory", "type": "SCALAR", "scalar": {"value": attributes["gpu_memory"]}},
            ],
            "resources": [
                *(
                    {**common, "name": key, "scalar": {"value": float(has)}}
                    for key, has in free.items()
                    if has
                ),
                {**common, "name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 9}]}},
            ],
        }
        framework.send("OFFERS", offers=[offer])

    def _decline(self, framework, body):
        for offer_id in body["offer_ids"]:
            if offer := self.offers.pop(offer_id["value"], None):
                self._filter(framework, offer[1], offer[2], body)

    def _filter(self, framework, agent, refused, body):
        framework.filters[agent.id] = (
            time.monotonic() + body.get("filters", {}).get("refuse_seconds", 5),
            refused,
        )

    def _accept(self, framework, body):
        (offer_id,) = body["offer_ids"]
        _, agent, free = self.offers.pop(offer_id["value"], (None, None, None))
        for info in (info for operation in body["operations"] for info in operation["launch"]["task_infos"]):
            if agent is None:
                self._tell(framework, info, "TASK_DROPPED", "REASON_INVALID_OFFERS")
            elif fault := self._fault(framework, agent, free, info):
                self.violations.append(fault)
                self._tell(framework, info, "TASK_ERROR", "REASON_TASK_INVALID", message=fault)
            else:
                agent.tasks.append(Task(agent, framework.id, info))
                agent.tasks[-1].start()
        if agent:
            self._filter(framework, agent, free, body)

    def _fault(self, framework, agent, free, info):
        if not {"name", "task_id", "agent_id", "command"} <= info.keys() or not info.get("resources"):
            return "Task lacks a required field"
        if info["agent_id"]["value"] != agent.id:
            return "Task uses invalid agent"
        if "/" in info["task_id"]["value"] or any(task.id == info["task_id"]["value"] for task in self.tasks):
            return "Task has an invalid or duplicate ID"
        for resource in info["resources"]:
            name, value = resource["name"], resource["scalar"]["value"]
            free[name] -= value
            if free[name] < 0 or resource.get("allocation_info") != {"role": framework.info["roles"][0]}:
                return "Total resources required by task are more than available"
            if name == "gpus" and value % 1:
                return "The 'gpus' resource must be an unsigned integer"
        return None

    def _kill(self, framework, body):
        if task := self._known(framework, body):
            task.kill()
        else:
            self._reconcile(framework, {"tasks": [body]})

    def _acknowledge(self, framework, body):
        task = self._known(framework, body)
        if not any(body["uuid"] == status["uuid"] for one in self.tasks for status in one.history):
            self.violations.append("acknowledged an update that was never sent")
        elif task and task.unacknowledged and task.unacknowledged[0]["uuid"] == body["uuid"]:
            task.unacknowledged.popleft()
            self._forward(task)

    def _reconcile(self, framework, body):
        unreachable = [{"value": agent.id} for agent in self.agents if not agent.reachable]
        for about in body["tasks"] or [task.info for task in self.tasks if self._known(framework, task.info)]:
            if task := self._known(framework, about):
                state = task.state
            elif "agent_id" not in about:
                state = "TASK_UNKNOWN"
            else:
                state = "TASK_UNREACHABLE" if about["agent_id"] in unreachable else "TASK_GONE"
            self._tell(framework, about, state, "REASON_RECONCILIATION")

    def _revive(self, framework, body):
        framework.suppressed, framework.filters = False, {}

    def _suppress(self, framework, body):
        framework.suppressed = True

    def _known(self, framework, about):
        """A master forgets a task once its last update is acknowledged."""
        for task in self.tasks:
            if (task.framework, task.id) == (
                framework.id,
                about["task_id"]["value"],
            ) and task.agent.reachable:
                return None if task.over and not task.unacknowledged else task
        return None

    def _tell(self, framework, about, state, reason, **fields):
        """The master's own updates have no uuid, and are sent once."""
        if state in ("TASK_DROPPED", "TASK_GONE", "TASK_UNREACHABLE", "TASK_UNKNOWN"):
            state = state if framework.can("PARTITION_AWARE") else "TASK_LOST"
        ids = {key: about[key] for key in ("task_id", "agent_id") if key in about}
        status = {
            **ids,
            "state": state,
            "reason": reason,
            "source": "SOURCE_MASTER",
            "timestamp": time.time(),
        }
        framework.send("UPDATE", status={**status, **fields})

    def _forward(self, task):
        if task.unacknowledged and task.agent.reachable and task.framework in self.frameworks:
            self.frameworks[task.framework].send("UPDATE", status=task.unacknowledged[0])
