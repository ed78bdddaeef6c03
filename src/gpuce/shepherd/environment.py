"""The variables that a job sees."""

from __future__ import annotations

import json
import os
import pwd
import socket
from collections.abc import Mapping
from math import inf
from typing import TYPE_CHECKING

from gpuce.devices import claims
from gpuce.devices.machine import UnknownFiles
from gpuce.model.attempt import Order
from gpuce.model.context import Context
from gpuce.model.device import Device
from gpuce.model.placeholders import ARRAY_JOB, expand
from gpuce.model.users import user_name
from gpuce.model.variables import referred_to, unset_warning
from gpuce.model.visits import JOB_PORTS
from gpuce.shepherd import answers
from gpuce.shepherd.steps import Failure
from gpuce.system.context import CHANGES
from gpuce.system.tree import MARK

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

# Below the range from which the kernel picks ports for outgoing connections.
# What a job may get from gpuce, beside its vendor's masks.
OWN_NAMES = (
    *("GPUCE_JOB_ID", "GPUCE_ATTEMPT", "GPUCE_PORT", "GPUCE_RESULT", "GPUCE_DONE", "GPUCE_DEADLINE"),
    *("GPUCE_GPU_COUNT", "GPUCE_GPU_UUIDS", "GPUCE_GPU_INDICES"),
    *("MASTER_PORT", "PET_MASTER_PORT", "PYTHONUNBUFFERED", "OMP_NUM_THREADS", "CUDA_DEVICE_ORDER", "PWD"),
)

# From these, libraries conclude that Slurm has started their processes.
_SIGNS_OF_SLURM = "SLURM_JOB_ID", "SLURM_JOBID", "SLURM_NTASKS", "SLURM_NPROCS"


class Port:
    """A TCP port that is free, and that no other gpuce job on this machine is given."""

    def __init__(self) -> None:
        self._number = os.getpid() * 7
        self._claim: socket.socket | None = None

    def free(self) -> int | None:
        for _ in JOB_PORTS:
            port = JOB_PORTS[self._number % len(JOB_PORTS)]
            self._claim = self._claim or claims.take(f"port/{port}")
            if self._claim is not None and _can_bind(port):
                return port
            claims.release([self._claim] if self._claim else [])
            self._claim = None
            self._number += 1
        return None


def _can_bind(port: int) -> bool:
    probe = socket.socket()
    try:
        probe.bind(("", port))
    except OSError:
        return False
    finally:
        probe.close()
    return True


def inherited_variables(context: Context, clean: bool, sandbox: bool) -> dict[str, str]:
    """What a job has before it names any, unless its node adds more."""
    login = _login_variables(context["environ"]) if sandbox else {}
    return login if clean else {**login, **context["environ"]}


def named_variables(order: Order, context: Context, known: Mapping[str, str] | None = None) -> dict[str, str]:
    """`known` has the values for references. With no shepherd to ask the node, they are the submitter's."""
    params = order["params"]
    named = {name: expand(value, params) for name, value in context.get("named", {}).items()}
    for variable in context.get("referring", ()):
        if known is None:
            known = {**inherited_variables(context, "clean_env" in order["spec"], False), **job_facts(order)}
        named[variable["name"]] = "".join(
            known.get(referred_to(piece), piece) if place % 2 else expand(piece, params)
            for place, piece in enumerate(variable["pieces"])
        )
    return named


def name_variables(attempt: Attempt) -> None:
    """Sets the variables that the job named, once those that it inherits on this node are known."""
    order, context = attempt.order, attempt.context
    login = _login_variables(context["environ"]) if "sandbox" in order["spec"] else {}
    known = attempt.inherited = {**login, **attempt.inherited, "PWD": os.path.abspath(attempt.cwd)}
    if referring := context.get("referring"):
        everything = {**known, **own_variables(attempt, known)}
        known = {name: value for name, value in everything.items() if value is not None}
        for warning in filter(None, (unset_warning(variable, known) for variable in referring)):
            attempt.warn(warning)
    attempt.named = named_variables(order, context, known)


def _login_variables(submitters: dict[str, str]) -> dict[str, str]:
    try:
        entry = pwd.getpwuid(os.getuid())
        login = {"HOME": entry.pw_dir, "SHELL": entry.pw_shell}
    except KeyError:
        login = {"HOME": "/", "SHELL": "/bin/sh"}
    login.update({name: submitters[name] for name in ("HOME", "LANG", "TZ") if name in submitters})
    user = user_name(os.getuid())
    return {**login, "USER": user, "LOGNAME": user, "PATH": "/usr/local/bin:/usr/bin:/bin"}


def job_facts(order: Order) -> dict[str, str]:
    """Those that are known before the job has a node."""
    script = order["script"]["variables"] if "script" in order else {}
    job, attempt = order.get("known_as") or (order["job"], order["attempt"])
    return {
        # In a sandbox, a script's files are in the job's own folder.
        **({"SLURM_SUBMIT_DIR": order["cwd"] or ".", **script} if script else {}),
        "GPUCE_JOB_ID": str(job),
        "GPUCE_ATTEMPT": str(attempt),
        "GPUCE_GPU_COUNT": str(order["spec"].get("gpus", 1)),
    }


def job_defaults(order: Order, base: Mapping[str, str], port: int | None = None) -> dict[str, str]:
    """Those that are set unless `base` has them."""
    wanted = {
        "MASTER_PORT": port,
        # The only name by which an older torchrun takes its port.
        "PET_MASTER_PORT": base.get("MASTER_PORT", port),
        "PYTHONUNBUFFERED": 1,
        "OMP_NUM_THREADS": order["spec"].get("cpus", 0) // order["spec"].get("tasks_per_node", 1),
    }
    if "script" in order and order["script"]["on_slurm"]:
        # Its count of CPUs is only an estimate.
        del wanted["OMP_NUM_THREADS"]
    return {name: str(value) for name, value in wanted.items() if value and name not in base}


def own_variables(attempt: Attempt, base: dict[str, str]) -> dict[str, str | None]:
    """What gpuce adds to `base`, the job's inherited and named variables. None removes one."""
    order, port = attempt.order, attempt.shepherd.port.free()
    gpus = [device for device in order["devices"] if device["kind"] == "gpu"]
    facts: dict[str, str | None] = {
        **job_facts(order),
        **answers.paths(attempt.answers.own),
        "GPUCE_DEADLINE": str(int(attempt.deadline)) if attempt.deadline < inf else None,
        "GPUCE_GPU_UUIDS": ",".join(gpu["uuid"] for gpu in gpus),
        "GPUCE_GPU_INDICES": ",".join(str(gpu["index"]) for gpu in gpus),
        "GPUCE_PORT": str(port or ""),
        MARK: order["token"],
    }
    if "script" in order and order["script"]["on_slurm"] and ARRAY_JOB in facts:
        # Here the script may hand it to Slurm's commands, which would take gpuce's id for another's job.
        facts[ARRAY_JOB] = base.get(ARRAY_JOB) or base.get("SLURM_JOB_ID", "")
    defaults = job_defaults(order, base, port)
    binding = order["grant"]["variables"]
    changes: dict[str, tuple[str | None, str | None]] = dict.fromkeys(facts, (None, None))
    changes.update({name: (None, value) for name, value in defaults.items()})
    if "allocation" not in order:
        # Jobs that this one submits are bound by its submitter's mask. In an allocation, they share its own.
        changes.update({name: (base.get(name), None) for name in binding})
    off_slurm = "script" in order and order["script"]["variables"] and not order["script"]["on_slurm"]
    hidden = dict.fromkeys(_SIGNS_OF_SLURM if off_slurm else ())
    changes.update({name: (base[name], None) for name in hidden if name in base})
    return {**hidden, **facts, **defaults, **binding, CHANGES: json.dumps(changes, separators=(",", ":"))}


def confine(attempt: Attempt) -> None:
    """Prepares for a program that can open no other devices than its own."""
    order = attempt.order
    if not order["devices"] and (order["spec"].get("gpus", 1) or order["spec"].get("mics")):
        why = f"{attempt.shepherd.node} shows no driver for its devices, so their files are unknown"
        raise Failure("not_started", f"{why}; check the node's driver, or ask for --gpus 0")
    try:
        devices = [Device(**fields) for fields in order["devices"]]
        attempt.variables.update(attempt.shepherd.machine(order).variables_when_alone(devices))
    except UnknownFiles as error:
        raise Failure("not_started", f"{error}; run the job without --image and --isolate") from None
