"""What agents have and offer, against what jobs need. Pure."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from gpuce.model.job import JobSpec
from gpuce.targets.batch import Card, Node
from gpuce.targets.mesos.api import Message
from gpuce.targets.mesos.settings import MesosSettings

# Every task must state these, and is held to them.
DEFAULT_CPUS, DEFAULT_MEM = 1, 4 << 30

# For each attribute that a job cares about, the values that will do.
Wishes = Mapping[str, Sequence[str]]


def amounts(spec: JobSpec) -> dict[str, float]:
    needs = {
        "gpus": spec.gpus,
        "cpus": spec.cpus or DEFAULT_CPUS,
        "mem": (spec.mem or DEFAULT_MEM) / (1 << 20),
    }
    return {name: math.ceil(amount) for name, amount in needs.items() if amount}


def scalar(name: str, value: float) -> Message:
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}}


def suits(attributes: Mapping[str, Any], wishes: Wishes) -> bool:
    return all(_text(attributes.get(name)) in values for name, values in wishes.items())


class Offer:
    """An offer, less what has been taken from it."""

    def __init__(self, offer: Message) -> None:
        self.id: Message = offer["id"]
        self.agent: str = offer["agent_id"]["value"]
        self.node: str = offer["hostname"]
        address = offer["url"]["address"]
        host = address.get("ip") or address["hostname"]
        self.url = f"{offer['url']['scheme']}://{f'[{host}]' if ':' in host else host}:{address['port']}"
        self._attributes = {
            one["name"]: one.get("text", one.get("scalar", {})).get("value")
            for one in offer.get("attributes", ())
        }
        # A name may come once for each reservation. Reserved ones go first, since no one else can use them.
        usable = [one for one in offer.get("resources", ()) if "scalar" in one and "revocable" not in one]
        self._left = sorted(usable, key=lambda one: one.get("role", "*") == "*")

    def take(self, needs: Mapping[str, float], wishes: Wishes) -> list[Message] | None:
        """All of a task's resources, each with the role that it was offered under, or None."""
        missing, taken, left = dict(needs), [], []
        for resource in self._left:
            name, has = resource["name"], resource["scalar"]["value"]
            if part := min(has, missing.get(name, 0)):
                # Mesos counts in thousandths.
                missing[name] = round(missing[name] - part, 3)
                taken.append(resource | scalar(name, part))
            left.append(resource | scalar(name, round(has - part, 3)))
        if any(missing.values()) or not suits(self._attributes, wishes):
            return None
        self._left = left
        return taken


def nodes(state: Message, settings: MesosSettings, wishes: Wishes) -> list[Node]:
    """The agents that suit, each with only what the framework's role may be offered."""
    return [_node(agent, settings) for agent in state["slaves"] if suits(agent["attributes"], wishes)]


def _node(agent: Message, settings: MesosSettings) -> Node:
    reserved = agent["reserved_resources"]
    pools = [pool for role, pool in reserved.items() if f"{settings.role}/".startswith(f"{role}/")]
    usable = {
        name: int(sum(pool.get(name, 0) for pool in [agent["unreserved_resources"], *pools]))
        for name in ("gpus", "cpus", "mem")
    }
    mebibytes = _text(agent["attributes"].get(settings.memory_attribute)) or ""
    card = Card(
        model=_text(agent["attributes"].get(settings.model_attribute)),
        memory_bytes=int(mebibytes) << 20 if mebibytes.isdecimal() else None,
    )
    # Mesos only counts GPUs, so the first of an agent's stand for those in use.
    unused = int(agent["resources"].get("gpus", 0) - agent["used_resources"].get("gpus", 0))
    free = min(usable["gpus"], unused)
    held = replace(card, state="allocated", reason="held by a Mesos task")
    return Node(
        name=agent["hostname"],
        cards=[held] * (usable["gpus"] - free) + [card] * free,
        cpus=usable["cpus"],
        memory_bytes=usable["mem"] << 20,
        down=None if agent["active"] and not agent.get("deactivated") else "its agent is not active",
    )


def _text(value: Any) -> str | None:
    """An attribute that looks like a number arrives as one."""
    return None if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
