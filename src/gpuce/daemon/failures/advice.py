"""What to ask for next time. A change is suggested only once it has passed the checks of `gpuce retry`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from math import ceil
from typing import Any, Literal, NamedTuple

from gpuce.api.types import Advice
from gpuce.daemon.failures.grouping import BY_ITSELF
from gpuce.daemon.failures.lastwords import LastWords
from gpuce.daemon.failures.shortage import GpuShortage
from gpuce.formats.optiontext import as_flags, as_typed
from gpuce.model.attempt import Receipt
from gpuce.model.device import memory_suffices, model_matches
from gpuce.model.errors import GpuceError
from gpuce.model.job import JobSpec, StoredJob
from gpuce.model.units import format_duration, format_size
from gpuce.targets.target import DeviceStatus

Change = dict[str, Any]

_GIB = 1 << 30
# Each check may be a question to a scheduler.
_MOST_TRIED = 6
_USE_LESS = "use a smaller batch, lower precision, or more GPUs"


class Trial(NamedTuple):
    """What the adviser may ask of the job's target. Both raise GpuceError."""

    cards: Callable[[], Awaitable[Sequence[DeviceStatus]]]
    check: Callable[[Change], Awaitable[object]]


class _Remedy(NamedTuple):
    text: str
    # None if a retry would not help, and empty if it would with no change.
    change: Change | None = None


async def advice_for(
    job: StoredJob, receipt: Receipt, words: LastWords | None, trial: Trial, ids: Sequence[str]
) -> Advice | None:
    """`ids` are of the jobs that the command is to retry."""
    said, spec = words if job.reason_code in BY_ITSELF else None, job.spec
    shortage = GpuShortage() if job.reason_code == "over_share" else said and said.gpu_shortage
    cause: Literal["gpu_memory", "memory", "time"]
    if job.reason_code == "timeout":
        cause, (text, change) = "time", await _more_time(spec, receipt, trial)
    elif shortage is not None and spec.gpus:
        cause, (text, change) = "gpu_memory", await _more_gpu_memory(spec, receipt, shortage, trial)
    elif job.reason_code == "oom" or (said and said.lacked_host_memory):
        cause, (text, change) = "memory", await _more_memory(spec, receipt, trial)
    else:
        return None
    if change is not None and spec.foreground:
        wanted = {name: value for name, value in change.items() if value is not None}
        text, change = f"{text} Run it again{f' with {as_flags(wanted)}' if wanted else ''}.", None
    command = None if change is None else " ".join(["gpuce retry", *ids, as_flags(change)]).strip()
    return {"cause": cause, "text": text, "options": change or {}, "command": command}


async def _first_allowed(changes: Iterable[Change], trial: Trial) -> tuple[Change | None, str]:
    """Or else why the last was refused."""
    refusal = ""
    for change in list(changes)[:_MOST_TRIED]:
        try:
            await trial.check(change)
        except GpuceError as error:
            refusal = str(error).partition(": ")[2] if str(error).startswith("cannot change") else str(error)
        else:
            return change, ""
    return None, refusal


def _larger(name: str, amount: float, step: int) -> list[Change]:
    """Twice as much or, failing that, a little more."""
    amounts = dict.fromkeys(ceil(amount * factor / step) * step for factor in (2, 1.5, 1.2))
    return [{name: as_typed(name, one)} for one in amounts]


async def _more_time(spec: JobSpec, receipt: Receipt, trial: Trial) -> _Remedy:
    had = spec.time or receipt.get("seconds") or 0
    text = f"It ran out of time after {format_duration(had)}."
    resume = "If it saves checkpoints, --resume-on timeout lets it go on in new attempts."
    if "timeout" in spec.resume_on:
        resume = f"It has used its {spec.max_resumes:,} resumes, and a retry gives it as many again."
    change, refusal = await _first_allowed(_larger("time", max(had, 1), 60 if had >= 60 else 1), trial)
    return _Remedy(
        f"{text} {resume}" if change else f"{text} It cannot have more: {refusal}. {resume}", change
    )


async def _more_memory(spec: JobSpec, receipt: Receipt, trial: Trial) -> _Remedy:
    had = max(spec.mem or 0, receipt.get("host_memory_bytes") or 0)
    text = "It ran out of main memory, which is not the GPU's."
    if not had:
        return _Remedy(f"{text} Reserve some with --mem, or load less at once.")
    change, refusal = await _first_allowed(_larger("mem", had, _GIB if had >= _GIB else 16 << 20), trial)
    if change is None:
        return _Remedy(
            f"{text} It cannot have more: {refusal}. Load less at once, or use fewer data workers."
        )
    return _Remedy(f"{text} It {'had' if had == spec.mem else 'reached'} {format_size(had)}.", change)


async def _more_gpu_memory(spec: JobSpec, receipt: Receipt, shortage: GpuShortage, trial: Trial) -> _Remedy:
    if shortage.own_limit:
        limit = format_size(shortage.own_limit)
        return _Remedy(f"It ran out of GPU memory at {limit}, which is a limit that the program set itself.")
    if shortage.taken_by_others:
        return await _room_from_others(spec, shortage, trial)
    needs = _what_it_needed(shortage)
    try:
        cards = [card for card in await trial.cards() if card.kind == "gpu"]
    except GpuceError as error:
        return _Remedy(f"It ran out of GPU memory{needs}. A larger --gpu-mem cannot be checked: {error}.")
    had = max(_memory_of(spec, receipt, cards), shortage.capacity)
    if spec.share and spec.gpu_mem and max(spec.gpu_mem, shortage.needed) < had:
        part = min(ceil(max(2 * spec.gpu_mem, shortage.needed) / _GIB), ceil(had / _GIB))
        if change := (await _first_allowed([{"gpu_mem": f"{part}G"}], trial))[0]:
            return _Remedy(
                f"It ran out of GPU memory with a share of {format_size(spec.gpu_mem)}{needs}.", change
            )
    text = f"It ran out of GPU memory{f' on a card of {format_size(had)}' if had else ''}{needs}."
    remedy = await _larger_card(spec, cards, had, shortage.needed, trial)
    return _Remedy(f"{text} {remedy.text}", remedy.change)


def _what_it_needed(shortage: GpuShortage) -> str:
    """Not every library says what the process had already."""
    if shortage.own:
        return f", and needed at least {format_size(shortage.needed)}"
    return f", when it asked for another {format_size(shortage.asked)}" if shortage.asked else ""


async def _room_from_others(spec: JobSpec, shortage: GpuShortage, trial: Trial) -> _Remedy:
    sizes = format_size(shortage.taken_by_others), format_size(shortage.capacity)
    text = "It ran out of GPU memory because another process had {} of the card's {}.".format(*sizes)
    if spec.share:
        change, _ = await _first_allowed([{"share": None}], trial)
        return _Remedy(f"{text} Without --share, it gets a card to itself.", change)
    own = "see that each of its own processes uses a different GPU" if spec.gpus > 1 else ""
    return _Remedy(
        f"{text} If that was not one of the job's own, retry it{own and f'; otherwise {own}'}.", {}
    )


async def _larger_card(
    spec: JobSpec, cards: Sequence[DeviceStatus], had: int, needed: int, trial: Trial
) -> _Remedy:
    where = "here" if spec.target == "local" else f"on {spec.target}"
    if not any(card.memory_bytes for card in cards):
        models = ", ".join(sorted({card.model for card in cards if card.model})[:8])
        choose = f"choose a larger one with --gpu-model (there are {models}), or " if models else ""
        return _Remedy(f"The memory of the cards {where} is not known; {choose}{_USE_LESS}.")
    larger = [card for card in cards if not memory_suffices(_nominal(card), had)]
    if not larger:
        unknown = " that tells its memory" * (not all(card.memory_bytes for card in cards))
        return _Remedy(f"No card {where}{unknown} is larger, so --gpu-mem cannot help; {_USE_LESS}.")
    if not (enough := [card for card in larger if (card.memory_bytes or 0) >= needed]):
        most = format_size(max(map(_nominal, larger)))
        return _Remedy(
            f"No card {where} has that much, as the largest has {most}, so --gpu-mem cannot help; {_USE_LESS}."
        )
    # If it is not known which card it had, only the largest is sure to be no smaller.
    enough.sort(key=_nominal, reverse=not had)
    change, refusal = await _first_allowed(_ways_to(enough, spec), trial)
    if change is None:
        return _Remedy(f"It cannot have a larger card: {refusal}. So {_USE_LESS}.")
    return _Remedy(f"There are cards of {change['gpu_mem']} {where}.", change)


def _ways_to(cards: Sequence[DeviceStatus], spec: JobSpec) -> Iterator[Change]:
    """The job's model or queue may keep it from a card."""
    seen = []
    for card in cards:
        change: Change = {"gpu_mem": f"{_nominal(card) // _GIB}G"}
        if not model_matches(spec.gpu_model, card.model):
            change["gpu_model"] = None
        for way in change, *({**change, "queue": queue} for queue in (card.queues or ())[:2]):
            if way not in seen:
                seen.append(way)
                yield way


def _nominal(card: DeviceStatus) -> int:
    """A card tells a little less than it is sold with."""
    return ceil((card.memory_bytes or 0) / _GIB) * _GIB


def _memory_of(spec: JobSpec, receipt: Receipt, cards: Sequence[DeviceStatus]) -> int:
    """Of the attempt's cards, or 0 if that cannot be told. A scheduler knows a card only by its node and model."""
    used = receipt.get("devices", ())
    if own := [
        card.memory_bytes or 0
        for card in cards
        if card.uuid and card.uuid in [one.get("uuid") for one in used]
    ]:
        return min(own)
    clues: list[Callable[[DeviceStatus], bool]] = [
        lambda card: model_matches(spec.gpu_model, card.model),
        lambda card: memory_suffices(spec.gpu_mem, card.memory_bytes),
        lambda card: card.node == receipt.get("node"),
        lambda card: any(model_matches(card.model, one.get("model")) for one in used[:1]),
    ]
    for clue in clues:
        cards = list(filter(clue, cards)) or cards
    sizes = {card.memory_bytes or 0 for card in cards}
    return sizes.pop() if len(sizes) == 1 else 0
