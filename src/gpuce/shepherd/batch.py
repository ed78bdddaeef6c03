"""The shepherd in a batch script. It starts in the batch's folder, with its task's number as its argument.

With another first word, the same program is the way into a running job, or the shepherd of a job's further node.
"""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf

from gpuce.devices import claims, mps, offering
from gpuce.devices.idle import Thresholds, judge
from gpuce.devices.machine import Machine
from gpuce.model.attempt import Order
from gpuce.model.device import FREE, UNHEALTHY, Device, Need
from gpuce.model.loading import load
from gpuce.model.units import format_duration
from gpuce.shepherd import exits, files, inner, probe, timelimit
from gpuce.shepherd.allocation import as_the_user_gave, assigned, is_outer, job_environment
from gpuce.shepherd.attempt import Attempt, Shepherd
from gpuce.shepherd.background import Background
from gpuce.shepherd.events import Events
from gpuce.shepherd.nodes import OTHER_NODE
from gpuce.shepherd.steps import Failure
from gpuce.system import door, tree
from gpuce.system.interpreter import restore_locale

_CANCEL_CHECK_SECONDS = 1.0
# While this file is in the batch's folder, the daemon has yet to learn how many GPUs the scheduler gives the jobs.
UNCOUNTED = "uncounted"
_UNCOUNTED_SECONDS = 120


def main() -> None:
    if sys.argv[1].startswith(door.ENTER):
        door.relay(sys.argv[1].removeprefix(door.ENTER))
    restore_locale()
    if sys.argv[1] == OTHER_NODE:
        load("gpuce.shepherd.nodes.other:main")(*sys.argv[2:])
    with open("orders", "rb") as orders:
        order: Order = json.loads(next(islice(orders, int(sys.argv[1]) - 1, None)))
    # Without a shared folder, the job runs in the one that the scheduler made for it.
    order["cwd"] = order["cwd"] or os.getcwd()
    _wait_until_counted()
    make_attempt = BatchAttempt
    if "each_node" in order["spec"]:
        # It forks, so it must come before this process has signal handlers or has taken the order.
        make_attempt = load("gpuce.shepherd.nodes.first:with_understudy")(order)
    tree.become_subreaper()
    # The program stays in the script's process group, where the scheduler's own signals reach it.
    shepherd = Shepherd(Events())
    try:
        taken = shepherd.take(order)
    except OSError as error:
        with suppress(OSError):
            print(error.strerror, file=sys.stderr, flush=True)
        os._exit(exits.UNWRITABLE)
    if not taken:
        print("gpuce: this attempt was cancelled, or has run before", file=sys.stderr)
        os._exit(1)
    if "pack" in order:
        from gpuce.shepherd.packer import Packer

        Packer(shepherd, order).run()
        os._exit(0)
    attempt = make_attempt(shepherd, order)
    receipt = attempt.run()
    attempt.finish()
    # The system daemon goes by this, since the job's owner can write a receipt.
    # Some schedulers take other statuses as an order to run again.
    os._exit(0 if receipt.get("exit_code") == 0 and not receipt.get("cause") else 1)


def leave_note(order: Order, event: str) -> None:
    """Only a hint, which spares the daemon asking the scheduler so often."""
    if inbox := order["allocation"]["inbox"]:
        with suppress(OSError):
            os.close(os.open(f"{inbox}/{order['job']}.{event}", os.O_WRONLY | os.O_CREAT, 0o600))


def _wait_until_counted() -> None:
    """A job that is over its owner's limit is cancelled meanwhile. One whose daemon is down goes ahead."""
    deadline = time.monotonic() + _UNCOUNTED_SECONDS
    while os.path.lexists(UNCOUNTED) and time.monotonic() < deadline:
        time.sleep(0.2)
        # An NFS client trusts what it knows of a folder, unless that is opened.
        os.close(os.open(".", os.O_RDONLY | os.O_DIRECTORY))


class BatchAttempt(Attempt):
    def __init__(self, shepherd: Shepherd, order: Order) -> None:
        super().__init__(shepherd, order, [])
        # When an earlier job of the same allocation let go of the devices.
        self.released_at = -inf
        self._looking = Background()
        self._look_at = 0.0
        self._cancelled = False
        self._inner = inner.InnerQueues()
        self._allowed: list[Device] = []
        # The time limit that the daemon has last left word of, and the last that has been acted on.
        self._told_limit: int | None = None
        self._heeded_limit: int | None = None
        self._asker: timelimit.Asker | None = None

    def prepare(self) -> None:
        allocation, node = self.order["allocation"], dict(os.environ)
        # The script may have added to the node's libraries, for our Python alone.
        if (libraries := node.pop("GPUCE_NODE_LIBRARIES", None)) is not None:
            ours = node.pop("LD_LIBRARY_PATH")
            node.update({"LD_LIBRARY_PATH": libraries} if libraries else {})
        super().prepare()
        # Limits and CPUs are the scheduler's to give.
        self.child_setup.clear()
        folder, outer, bare = os.getcwd(), allocation["outer"], allocation.get("starts_bare", False)
        self.inherited = {
            name: as_the_user_gave(value, folder, self.cwd, self.order.get("name", ""))
            if is_outer(name, outer)
            else value
            for name, value in job_environment(self.inherited, node, outer, bare).items()
        }
        # Drivers and container runtimes may need the submitter's settings, such as LD_LIBRARY_PATH.
        self.context = {
            **self.context,
            "environ": {**node, **job_environment(self.context["environ"], node, outer, bare)},
        }
        os.environ.update(self.context["environ"].items() - node.items())
        if libraries is not None:
            os.environ["LD_LIBRARY_PATH"] = ours  # The readers run on our Python.
        self._learn_limit(node)
        self._find_devices(node)
        self.variables[inner.VARIABLE] = self._inner.value

    def allowed_devices(self) -> list[Device]:
        return self._allowed

    def after_program(self) -> None:
        self._inner.wait(self.supervisor, self.order["job"], self.order["grace"])
        warning = self.order["allocation"].get("warning")
        if warning and warning["unseen"] and self.supervisor.cause is None:
            # Only the time can tell. The limit may have been changed, or the job suspended.
            end = (self._asker and self._asker.end()) or self.deadline
            self.supervisor.ever_warned |= time.time() >= end - warning["before"]

    def collect_answers(self) -> None:
        # They may have been written on another node.
        files.look_afresh(self.order["files"])
        super().collect_answers()

    def finish(self) -> bool:
        """Writes the receipt. False if there was no room for it."""
        try:
            self.write_receipt(durable=(self.receipt.get("seconds") or 0) > 10)
        except OSError as error:
            with suppress(OSError):
                files.write_status(self.order["files"], self.order["token"], self.receipt)
            with suppress(OSError):
                print(f"gpuce: cannot write the job's receipt: {error.strerror}", file=sys.stderr)
            return False
        finally:
            leave_note(self.order, "ended")
        return True

    def bind(self) -> None:
        super().bind()
        if not self.order["devices"]:
            # The scheduler holds them for the job, although this node cannot say which they are.
            counts = {"gpu": self.order["spec"].get("gpus", 1), "mic": self.order["spec"].get("mics", 0)}
            self.receipt["devices"] = [{"kind": kind} for kind, count in counts.items() for _ in range(count)]
        self.announce_start()

    def announce_start(self) -> None:
        self.save_progress(wait=True)
        leave_note(self.order, "started")

    def tick(self) -> float:
        if self._cancelled:
            self.supervisor.obey({"do": "cancel"})
        elif (now := time.monotonic()) >= self._look_at:
            self._look_at = now + _CANCEL_CHECK_SECONDS
            self._looking.start(self.look_for_word)
        if (limit := self._told_limit) is not None and limit != self._heeded_limit:
            self._heeded_limit = limit
            self._follow(timelimit.LimitReport(limit, None))
        return min(super().tick(), _CANCEL_CHECK_SECONDS)

    def _learn_limit(self, node: dict[str, str]) -> None:
        allocation, spec = self.order["allocation"], self.order["spec"]
        end = timelimit.end_in(node.get(allocation.get("end_variable", ""), ""))
        if "time" in spec and (changed := files.read_limit(self.order["files"])):
            # It was changed while the job waited, after the order had been written.
            self.deadline = time.time() + timelimit.followed(spec["time"], changed)
        if command := allocation.get("limit_command"):
            self._asker = timelimit.Asker(command, node)
            if "time" in spec:
                self.supervisor.limit_stands = partial(self._has_asked, self._asker)
            # Not for every job, or a sweep of short ones would hammer the scheduler.
            if end is None and "resume_on" in spec:
                end = self._asker.end()
        self.deadline = min(self.deadline, end or inf)

    def _has_asked(self, asker: timelimit.Asker) -> bool:
        if (asked := asker.has_asked()) and (answer := asker.take_answer()):
            self._follow(answer)
        return asked

    def _follow(self, answer: timelimit.LimitReport) -> None:
        self.supervisor.change_limit(
            timelimit.followed(self.order["spec"]["time"], answer.limit), answer.used
        )

    def look_for_word(self) -> None:
        if files.is_asked_to_cancel(self.order["files"]):
            self._cancelled = True
            self.shepherd.events.wake()
        if "time" in self.order["spec"]:
            self._told_limit = files.read_limit(self.order["files"])

    def _find_devices(self, node: dict[str, str]) -> None:
        order, spec, allocation = self.order, self.order["spec"], self.order["allocation"]
        need = Need(
            spec.get("gpus", 1),
            spec.get("gpu_model"),
            spec.get("gpu_mem"),
            spec.get("gpu_vendor"),
            spec.get("mics", 0),
        )
        order["devices"], order["readings"], order["grant"] = (
            [],
            [],
            {"variables": {}, "nodes": [], "mounts": [], "cdi": []},
        )
        machine = self.shepherd.machine(order)
        machine.refresh()
        listed = assigned(allocation["assignment"], node)
        was_given = listed is not None or any(name in node for name in allocation["outer"]["devices"])
        # Even a script that asks for none has those that come with a whole node.
        if "script" in order and order["script"]["all_gpus"] and (need.gpus or was_given):
            need = need._replace(gpus=_count_given(machine, node, need.gpus))
            spec["gpus"] = need.gpus
        if not need.gpus and not need.mics:
            order["grant"] = machine.grant([]).to_json()
            return
        if allocation["assignment"]["required"] and len(listed or ()) < need.gpus:
            raise self._too_few(len(listed or ()), need)
        if not machine.devices:
            self._run_unchecked(machine, need, listed, node)
            return

        allowed = machine.visible(node)
        if listed is not None and any(_is_among(device, listed) for device in machine.devices):
            # A list of the host's numbers means nothing where a cgroup has renumbered the devices.
            named = [device for device in allowed if device.kind != "gpu" or _is_among(device, listed)]
            named = offering.assign(named, dict.fromkeys(machine.vendors, ",".join(listed)))
            allowed = named if len(named) >= need.gpus or len(listed) < need.gpus else allowed
        self._allowed = allowed
        # Several slices are of no use to one process, but a job that was given them may have several.
        each = need._replace(gpus=min(need.gpus, 1)) if was_given else need
        if need.choose(list(filter(each.suits, allowed))) is None:
            # The site's word for a model need not be the driver's, and the scheduler has matched it already.
            each = each._replace(gpu_model=None)
        suitable = sorted(filter(each.suits, allowed), key=lambda one: (one.by_model, one.rank))
        if need.choose(suitable) is None:
            raise self._too_few(sum(device.kind == "gpu" for device in suitable), need)
        if spec.get("share") or allocation["assignment"].get("share_variable") in node:
            devices = self._join_others(machine, need.choose(suitable) or [])
        else:
            devices = self._claim_idle(machine, need, suitable)
        if mps.is_named_in({**self.inherited, **self.context.get("named", {})}) or mps.is_at_default(node):
            devices = mps.through_it(devices)
        order["devices"] = [device.to_json() for device in devices]
        order["grant"] = machine.grant(devices).to_json()
        # The job may share out its allocation with a gpuce of its own, which must not wait for our claims.
        self.variables[claims.SCOPE_VARIABLE] = order["token"]

    def _run_unchecked(
        self, machine: Machine, need: Need, listed: list[str] | None, node: dict[str, str]
    ) -> None:
        if faults := [str(error) for error in machine.missing.values() if error.installed]:
            raise Failure("no_driver", f"on {self.shepherd.node}, {faults[0]}")
        mask = node.get("CUDA_VISIBLE_DEVICES")
        given = listed if mask is None else [entry for entry in mask.split(",") if entry]
        if given is not None and len(given) < need.gpus:
            raise self._too_few(len(given), need)
        if mask is None and listed is not None:
            self.order["grant"]["variables"] = {
                "CUDA_VISIBLE_DEVICES": ",".join(listed),
                "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            }
        self.warn(
            f"no GPU driver is visible on {self.shepherd.node}, so the job has the scheduler's variables unchecked"
        )

    def _join_others(self, machine: Machine, devices: list[Device]) -> list[Device]:
        """The scheduler shares these out, so they need only be healthy."""
        self.order["spec"]["share"] = True
        for device in devices:
            reading = machine.read(device)
            unused = reading._replace(processes=[], memory_used=None, utilization=None)
            if (verdict := judge(unused, Thresholds(**self.order["settings"]["idle"]))).state == UNHEALTHY:
                raise Failure(
                    "devices_busy", f"on {self.shepherd.node}, {device.label} is unhealthy: {verdict.reason}"
                )
            self.order["readings"].append(reading.counters())
        return devices

    def _claim_idle(self, machine: Machine, need: Need, suitable: list[Device]) -> list[Device]:
        limits = Thresholds(**self.order["settings"]["idle"])
        patience = self.order["allocation"]["device_wait"]
        patience = min(patience, probe.DEVICE_WAIT) if probe.is_probe(self) else patience
        deadline = time.monotonic() + patience
        while self.supervisor.cause is None:
            obstacles: dict[str, str] = {}
            while chosen := need.choose([device for device in suitable if device.uuid not in obstacles]):
                held = claims.take_all(sorted(device.uuid for device in chosen))
                if held is None:
                    holders = [
                        (one, claims.holder(one.uuid) or (claims.shares(one.uuid) and "sharing jobs"))
                        for one in chosen
                    ]
                    obstacles.update(
                        {one.uuid: f"{one.label} is held by {who}" for one, who in holders if who}
                    )
                    continue
                readings = [machine.read(device) for device in chosen]
                lagging = time.monotonic() < self.released_at + limits.utilization_lag
                verdicts = [(one, judge(reading, limits, lagging)) for one, reading in zip(chosen, readings)]
                if all(verdict.state == FREE for _, verdict in verdicts):
                    if (taken := claims.lock_files(chosen, held)) is None:
                        self.claims, self.order["readings"] = held, [one.counters() for one in readings]
                        return chosen
                    obstacles[taken.device.uuid] = f"{taken.device.label} is held by {claims.OTHER_NAMESPACE}"
                    taken.file.close()
                claims.release(held)
                obstacles.update(
                    {
                        one.uuid: f"{one.label} is {verdict.state}: {verdict.reason}"
                        for one, verdict in verdicts
                        if verdict.state != FREE
                    }
                )
            in_the_way = "; ".join(list(obstacles.values())[:4])
            if time.monotonic() > deadline:
                message = f"no idle devices on {self.shepherd.node} within {format_duration(patience)}: {in_the_way}"
                raise Failure("devices_busy", message)
            self.supervisor.pause(0.5)
        raise Failure(self.supervisor.cause, self.supervisor.message or "")

    def _too_few(self, count: int, need: Need) -> Failure:
        target = self.order["allocation"]["target"]
        return Failure(
            "unassigned",
            f"{target} gave it {count} of the {need.gpus} GPUs that it needs on {self.shepherd.node}",
        )


def _count_given(machine: Machine, node: dict[str, str], estimate: int) -> int:
    """The GPUs that the scheduler's variables leave to the job, which are all of the node's if it sets none."""
    if machine.devices:
        return sum(device.kind == "gpu" for device in machine.visible(node))
    mask = node.get("CUDA_VISIBLE_DEVICES")
    return estimate if mask is None else len(list(filter(None, mask.split(","))))


def _is_among(device: Device, names: list[str]) -> bool:
    return any(
        str(device.index) == name if name.isdecimal() else device.uuid.startswith(name) for name in names
    )
