"""A request against a cluster's inventory: the site's models that will do, or why no node ever will."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import NamedTuple

from msgspec.structs import replace

from gpuce.model.attempt import Receipt
from gpuce.model.device import ALLOCATED, DRAINED, FREE, memory_suffices, model_matches
from gpuce.model.errors import Refused, suggestion
from gpuce.model.job import JobSpec
from gpuce.model.units import counted, format_size
from gpuce.targets.batch.scheduler import BatchSettings, Card, Node
from gpuce.targets.target import DeviceStatus, Finding
from gpuce.targets.wording import wanted

# The other fields of a card are listed as they are.
_JUDGED_HERE = {"index", "state", "reason"}
# Of one range in a job's list, which its owner may have written.
_MOST_NODES = 1024


def with_site_memory(nodes: Sequence[Node], settings: BatchSettings) -> list[Node]:
    """Fills in the GPU memory that the scheduler does not know and the settings do."""

    if not settings.gpu_memory:
        return list(nodes)

    def complete(card: Card) -> Card:
        stated = settings.gpu_memory.get(card.model or "")
        return replace(card, memory_bytes=int(stated)) if stated else card

    return [replace(node, cards=[complete(card) for card in node.cards]) for node in nodes]


def site_model(spec: JobSpec, settings: BatchSettings) -> str | None:
    aliases = {alias.lower(): name for alias, name in settings.gpu_models.items()}
    return spec.gpu_model and aliases.get(spec.gpu_model.lower(), spec.gpu_model)


@lru_cache(maxsize=1024)
def is_slice(model: str | None) -> bool:
    """Whether it is a MIG profile, such as `nvidia_h100_80gb_hbm3_1g.10gb`, and no whole card."""
    return bool(re.search(r"\dg[._-]?\d+gb|(?<![a-z])mig(?![a-z])", model or "", re.IGNORECASE))


def models_for(
    spec: JobSpec,
    nodes: Sequence[Node] | None,
    settings: BatchSettings,
    matches_memory: bool,
    target: str,
    where: str | None = None,
) -> list[str] | None:
    """None if the request needs no particular model. Without an inventory, only the settings can tell.

    `where` is for messages, if the nodes are only a part of the target.
    """
    model = site_model(spec, settings)
    by_memory = bool(spec.gpu_mem) and not matches_memory
    if nodes is None and not by_memory:
        return [model] if model else None
    if nodes is not None:
        nodes = _in_queue(spec, nodes, target)
    every = {
        card for cards in {tuple(node.cards) for node in nodes or ()} for card in cards if card.kind == "gpu"
    }
    # A process can use only one slice, and a card's name is a part of its slices' names.
    only_slices = all(is_slice(card.model) for card in every)
    takes_slices = is_slice(model) if model else spec.gpus == 1 and (bool(spec.gpu_mem) or only_slices)

    def suits(card: Card) -> bool:
        unjudged = matches_memory and card.memory_bytes is None
        return (
            card.kind == "gpu"
            and (takes_slices or not is_slice(card.model))
            and model_matches(model, card.model)
            and (unjudged or memory_suffices(spec.gpu_mem, card.memory_bytes))
        )

    counts: Counter[str | None] = Counter()
    if nodes is None:
        stated = [Card(model=name, memory_bytes=size) for name, size in settings.gpu_memory.items()]
        cards = [card for card in stated if suits(card)]
        if not cards:
            raise Refused(_memory_unknown(spec, (), target))
    else:
        # Thousands of nodes are of a few kinds.
        alike = Counter(tuple(node.cards) for node in nodes if _has_room(spec, node))
        groups = [
            (group, n) for cards, n in alike.items() if len(group := list(filter(suits, cards))) >= spec.gpus
        ]
        if sum(n for _, n in groups) < spec.nodes:
            raise Refused(_shortfall(spec, nodes, by_memory, target, where or target))
        judged = [card for card in every if by_memory or is_slice(card.model)]
        if not model and (not spec.gpus or all(map(suits, judged))):
            return None
        enough = set()
        for group, n in groups:
            for name, each in Counter(card.model for card in group).items():
                counts[name] += each * n
                enough |= {name} if each >= spec.gpus else set()
        # A model of which one node has enough comes before those that would have to be mixed.
        cards = [card for group, _ in groups for card in group]
        cards = [card for card in cards if card.model in enough] or cards
        if not (model or by_memory or any(card.model for card in cards)):
            return None
    cards.sort(
        key=lambda card: (
            (card.model or "").lower() != (model or "").lower(),
            card.memory_bytes or 0,
            -counts[card.model],
        )
    )
    if not (names := list(dict.fromkeys(card.model for card in cards if card.model))):
        raise Refused(
            f"{target} does not name its GPUs' models, so those with enough memory cannot be asked for"
        )
    return names


def _in_queue(spec: JobSpec, nodes: Sequence[Node], target: str) -> Sequence[Node]:
    if spec.queue is None:
        return nodes
    names = {name.partition("@")[0] for name in spec.queue.split(",")}
    chosen = [node for node in nodes if node.queues is None or names & set(node.queues)]
    if not chosen and nodes:
        known = sorted({queue for node in nodes for queue in node.queues or ()})
        close = suggestion(spec.queue, known) or f"; it has {', '.join(known)}"
        raise Refused(f"{target} has no queue {spec.queue!r}{close}")
    return chosen


def _has_room(spec: JobSpec, node: Node) -> bool:
    return (
        (node.cpus is None or (spec.cpus or 0) <= node.cpus)
        and (node.memory_bytes is None or (spec.mem or 0) <= node.memory_bytes)
        and (not spec.mics or spec.mics <= sum(card.kind == "mic" for card in node.cards))
    )


def _shortfall(spec: JobSpec, nodes: Sequence[Node], by_memory: bool, target: str, where: str) -> str:
    if by_memory and _lacks_memory(nodes):
        return _memory_unknown(spec, nodes, target)
    needs = [
        wanted(spec),
        spec.cpus and counted(spec.cpus, "CPU"),
        spec.mem and f"{format_size(spec.mem)} of memory",
    ]
    each = f" on each of {spec.nodes} nodes" if spec.nodes > 1 else " on one node"
    has = "; ".join(
        f"{counted(n, 'node')} with {kind}" for kind, n in Counter(map(describe, nodes)).most_common(5)
    )
    return f"the job needs {', '.join(need for need in needs if need)}{each}, and {where} has {has or 'no nodes'}"


def _lacks_memory(nodes: Sequence[Node]) -> bool:
    """Whether a card's memory is unknown that might have done. Only a slice's name is sure to tell it."""
    cards = [card for node in nodes for card in node.cards if not is_slice(card.model)]
    return bool(cards) and not any(card.memory_bytes for card in cards)


def describe(node: Node) -> str:
    return _described(tuple(node.cards), node.cpus, node.memory_bytes)


@lru_cache(maxsize=1024)
def _described(own: tuple[Card, ...], cpus: int | None, memory: int | None) -> str:
    cards = Counter(
        (card.model or card.kind.upper())
        + (f" ({format_size(card.memory_bytes)})" if card.memory_bytes else "")
        for card in own
    )
    parts = [f"{count} x {kind}" for kind, count in cards.items()] or ["no GPU"]
    parts += [counted(cpus, "CPU")] if cpus else []
    return ", ".join(parts + ([format_size(memory)] if memory else []))


class HeldCard(NamedTuple):
    """A card that one of the queue's jobs has, as that job's node describes it."""

    job: int
    label: str
    kind: str
    # The site's word, if it is known.
    model: str | None
    number: int | None
    is_shared: bool


def node_names(listed: str) -> list[str]:
    """`n[08-09,12],m1` gives n08, n09, n12 and m1."""
    names = []
    for before, ranges, after in re.findall(r"([^,\[]+)(?:\[([\d,-]+)\]([^,]*))?", listed):
        for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
            numbers = range(int(first), int(last or first) + 1)[:_MOST_NODES]
            names += [f"{before}{number:0{len(first)}}{after}" for number in numbers]
        names += [before] * (not ranges)
    return names


def cards_by_node(
    receipt: Receipt, listed: str | None, each_node: bool
) -> Iterator[tuple[str, str, int | None]]:
    """The node, kind and number of each card that a job has. `listed` are its nodes, if the scheduler has said."""
    nodes, cards = node_names(listed or receipt.get("node") or ""), receipt.get("devices", [])
    if each_node:
        for card, anywhere in zip(cards, cycle(nodes), strict=False):
            node = card.get("node") or anywhere
            if not listed or node in nodes:
                yield node, card.get("kind", "gpu"), card.get("index")
        return
    for place, node in enumerate(nodes):
        for card in cards:
            # Only the first node has a shepherd to tell their numbers.
            yield node, card.get("kind", "gpu"), None if place else card.get("index")


def device_rows(
    nodes: Sequence[Node], target: str, drained: str | None, ours: Mapping[str, list[HeldCard]]
) -> list[DeviceStatus]:
    """`ours` is by node."""
    rows = []
    for node in nodes:
        for position, (card, held) in enumerate(zip(node.cards, _holders(node, ours), strict=True)):
            is_out = card.state == FREE and (node.down or drained)
            rows.append(
                DeviceStatus(
                    **{key: getattr(card, key) for key in set(card.__struct_fields__) - _JUDGED_HERE},
                    index=position if card.index is None else card.index,
                    state=DRAINED if is_out else card.state,
                    reason=", ".join(one.label for one in held) or card.reason or is_out or None,
                    node=node.name,
                    target=target,
                    jobs=[one.job for one in held],
                    queues=node.queues,
                    node_cpus=node.cpus,
                    node_memory_bytes=node.memory_bytes,
                )
            )
    return rows


def _holders(node: Node, ours: Mapping[str, list[HeldCard]]) -> list[list[HeldCard]]:
    """For each of its cards. A job whose cgroup has renumbered them gets others that the scheduler has given out."""
    holders: list[list[HeldCard]] = [[] for _ in node.cards]
    unplaced = []

    def place(held: HeldCard, number: int | None) -> bool:
        for card, others in zip(node.cards, holders, strict=True):
            is_like = card.kind == held.kind and held.model in (None, card.model)
            has_room = all(held.is_shared and one.is_shared and one.job != held.job for one in others)
            if is_like and card.state == ALLOCATED and has_room and number in (None, card.index):
                others.append(held)
                return True
        return False

    for held in ours.get(node.name, ()):
        if held.number is None or not place(held, held.number):
            unplaced.append(held)
    for held in sorted(unplaced, key=lambda held: held.model is None):
        place(held, None)
    return holders


def node_findings(nodes: Sequence[Node], remedy: str) -> list[Finding]:
    """`remedy` is for a cluster in which no GPU is seen."""
    if not (with_cards := [node for node in nodes if node.cards]):
        return [Finding("nodes", "fault", f"none has a GPU; {remedy}")]
    kinds = Counter(map(describe, with_cards))
    findings = [Finding("nodes", "ok", f"{counted(n, 'node')} with {kind}") for kind, n in kinds.items()]
    return findings + [Finding(node.name, "warning", node.down) for node in with_cards if node.down][:10]


def _memory_unknown(spec: JobSpec, nodes: Sequence[Node], target: str) -> str:
    models = [
        card.model
        for node in nodes
        for card in node.cards
        if card.model and card.kind == "gpu" and not card.memory_bytes
    ]
    asked = [model for model in models if model_matches(spec.gpu_model, model)]
    example = json.dumps((asked or models or [spec.gpu_model or "a100"])[0])
    return (
        f"{target} does not say how much memory its GPUs have. Use --gpu-model in place of --gpu-mem, or state "
        f"each model's in the settings, under [targets.{target}]: "
        f'gpu_memory = {{ {example} = "SIZE" }}'
    )
