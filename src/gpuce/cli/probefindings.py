"""What the job of `gpuce doctor --probe` has shown, and the settings that follow from it. Pure."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from gpuce.api.options import Options
from gpuce.api.types import DeviceView, FindingView, JobView
from gpuce.cli.jobtext import state_in_words
from gpuce.model.device import DeviceJson, memory_suffices, model_matches
from gpuce.model.units import counted, format_size
from gpuce.shepherd.probe import PREFIX, NodeReport
from gpuce.targets.batch.launch import NO_PYTHON, STATE_FOLDER

# If the probe needed these, so will the site's other jobs.
_OF_THE_SITE = "queue", "account", "qos"
_OF_DEVICES = "no_driver", "unassigned", "devices_busy"


class Outcome(NamedTuple):
    job: JobView
    # Of its target.
    kind: str
    # Those that the user gave.
    options: Options
    output: str
    errors: str
    # As the target lists them.
    cards: list[DeviceView]
    writable_here: bool
    # The target's table as it is now.
    settings: Mapping[str, Any]
    settings_file: str


def finding(check: str, status: str, detail: str) -> FindingView:
    return {"check": check, "status": status, "detail": detail}


def added_to(before: list[FindingView], outcome: Outcome) -> list[FindingView]:
    job, report = outcome.job, _report_in(outcome.output)
    reason = job["reason"] or ""
    named = _by_site_name(report, outcome) if report and outcome.kind != "local" else {}
    if report is None:
        found = _without_a_shepherd(outcome) if job["state"] == "succeeded" else _not_started(job)
    else:
        found = [*_of_the_node(report, outcome), *_of_devices(report, outcome), *_of_models(named, outcome)]
    if job["state"] == "succeeded":
        found.insert(
            0, finding("probe", "ok", f"job {job['id']} ran on {report['node'] if report else job['node']}")
        )
    else:
        # Its reason is given once, under the check that it belongs to.
        explained = any(reason in one["detail"] for one in found)
        words = (
            f"job {job['id']} did not succeed" if explained else state_in_words(job) + _last_words(outcome)
        )
        found.insert(0, finding("probe", "fault", words))
    if toml := _needed_settings(outcome, named):
        found.append(
            {**finding("settings", "warning", f"add these settings to {outcome.settings_file}"), "toml": toml}
        )
    # The node has now answered what could only be asked before.
    answered = report is not None or STATE_FOLDER in reason
    asked = [one for one in before if one["check"].endswith("state folder") and one["status"] == "warning"]
    return [one for one in before if not (answered and one in asked)] + found


def _last_words(outcome: Outcome) -> str:
    """The job's logs go with it."""
    lines = f"{outcome.output}\n{outcome.errors}".splitlines()
    said = [line.strip() for line in lines if line.strip() and not line.startswith(PREFIX)]
    new = [line for line in said if (outcome.job["reason"] or "\0") not in line]
    return f"; it said: {'; '.join(new[-3:])[-600:]}" if new else ""


def _report_in(output: str) -> NodeReport | None:
    """The last, since a site may have all jobs add to one file."""
    lines = [line.removeprefix(PREFIX) for line in output.splitlines() if line.startswith(PREFIX)]
    try:
        return msgspec.convert(json.loads(lines[-1]), NodeReport) if lines else None
    except (ValueError, msgspec.ValidationError):
        return None


def _not_started(job: JobView) -> list[FindingView]:
    reason = job["reason"] or ""
    checks = [
        check for check, words in [("state folder", STATE_FOLDER), ("python", NO_PYTHON)] if words in reason
    ]
    return [finding(check, "fault", reason) for check in checks]


def _without_a_shepherd(outcome: Outcome) -> list[FindingView]:
    """Such a job needs no Python and no folder of ours."""
    wanted = outcome.job["request"]["gpus"]
    shown = re.findall(r"^(.+), (\d+|\[.*\])$", outcome.output, re.M)
    if not wanted:
        return []
    if not shown:
        return [finding("devices", "warning", "the job has no nvidia-smi, so its devices are unchecked")]
    cards = _in_words((model, int(size) << 20 if size.isdecimal() else None) for model, size in shown)
    detail = f"the job asked for {counted(wanted, 'GPU')}, and sees {cards}"
    return [
        finding(
            "devices", "ok" if len(shown) == wanted else "fault" if len(shown) < wanted else "warning", detail
        )
    ]


def _of_the_node(report: NodeReport, outcome: Outcome) -> list[FindingView]:
    node, folder = report["node"], outcome.job["cwd"]
    found = [finding("python", "ok", f"{node} has {report['python_version']}, as {report['python']}")]
    if not _is_transferred(outcome, report):
        found.append(finding("state folder", "ok", f"{node} can write to it"))
    if _is_transferred(outcome, report):
        status, detail = "ok", "jobs run in a folder that the scheduler makes for them"
    elif why := report["unseen"]:
        status, detail = "fault", f"{node} does not see {folder} ({why}); submit from a shared folder"
    elif why := report["unwritable"]:
        status = "fault" if outcome.writable_here else "warning"
        detail = f"{node} cannot write to {folder} ({why}); submit from a folder that nodes can write to"
    else:
        status, detail = "ok", f"{node} can write to {folder}"
    return [*found, finding("current folder", status, detail)]


def _is_transferred(outcome: Outcome, report: NodeReport) -> bool:
    return report["folder"] != outcome.job["cwd"]


def _of_devices(report: NodeReport, outcome: Outcome) -> list[FindingView]:
    job, node = outcome.job, report["node"]
    wanted, target = job["request"]["gpus"], job["target"]
    gpus = [device for device in report["devices"] if device["kind"] == "gpu"]
    found = [finding("driver", "fault", f"on {node}, {fault}") for fault in report["driver_faults"]]
    if gpus:
        cards = _in_words((gpu["model"], gpu["memory_bytes"]) for gpu in gpus)
        found.append(finding("driver", "ok", f"{node} shows {cards}"))
    elif wanted and not found:
        detail = (
            f"{node} shows no GPU driver, so jobs get {target}'s variables unchecked and are not measured"
        )
        found.append(finding("driver", "warning", detail))
    if job["reason_code"] in _OF_DEVICES:
        found += [finding("devices", "fault", job["reason"] or "")] * (job["reason_code"] != "no_driver")
    elif gpus and wanted:
        given = ", ".join(f"GPU {gpu['index']}" for gpu in job["gpus"] if gpu["index"] is not None)
        chooser = f"{target} gave the job" if report["allowed"] == wanted else "gpuce picked the idle"
        found.append(finding("devices", "ok", f"{chooser} {given or counted(wanted, 'GPU')}"))
    listed = len(_cards_of(node, outcome.cards))
    # Where a job can open only its own cards, the driver shows it no others.
    if gpus and listed > len(gpus) != wanted:
        detail = f"{target} counts {counted(listed, 'GPU')} on {node}, and its driver shows {len(gpus)}"
        found.append(finding("devices", "fault", f"{detail}, so some jobs will fail there; tell the site"))
    return found


def _in_words(cards: Iterable[tuple[str | None, int | None]]) -> str:
    names = Counter((model or "GPU") + (f" ({format_size(size)})" if size else "") for model, size in cards)
    return ", ".join(f"{count} x {name}" for name, count in names.items())


def _cards_of(node: str, cards: list[DeviceView]) -> list[DeviceView]:
    host = node.partition(".")[0]
    return [card for card in cards if card["kind"] == "gpu" and card["node"].partition(".")[0] == host]


def _by_site_name(report: NodeReport, outcome: Outcome) -> dict[str, DeviceJson]:
    """A device of each model that the site has a name for, where it is certain which that is."""
    gpus = [device for device in report["devices"] if device["kind"] == "gpu"]
    cards = _cards_of(report["node"], outcome.cards)
    asked = outcome.job["request"]["gpu_model"]
    names = list(dict.fromkeys(card["model"] for card in cards if card["model"]))
    named = {}
    for name in names if outcome.cards else filter(None, [asked]):
        if name == asked:
            meant = [gpu for gpu in gpus if gpu["uuid"] in {given["uuid"] for given in outcome.job["gpus"]}]
        else:
            meant = [
                gpu for gpu in gpus if all(model_matches(word, gpu["model"]) for word in name.split("_"))
            ]
        if not _are_alike(meant) and len(cards) == len(gpus):
            meant = [gpu for card, gpu in zip(cards, gpus, strict=True) if card["model"] == name]
        elif not meant and len(names) == 1:
            meant = gpus
        if _are_alike(meant):
            named[name] = meant[0]
    return named


def _are_alike(gpus: list[DeviceJson]) -> bool:
    return len({(gpu["model"], gpu["memory_bytes"]) for gpu in gpus}) == 1


def _other_word(name: str, gpu: DeviceJson) -> str | None:
    """The word that people know a card by, such as a100, unless the site's name for it has that."""
    word = re.search(r"\b[a-z]*\d+", (gpu["model"] or "").lower())
    return word[0] if word and not gpu["solo"] and word[0] not in name.lower() else None


def _of_models(named: Mapping[str, DeviceJson], outcome: Outcome) -> list[FindingView]:
    target, found = outcome.job["target"], []
    for name, gpu in named.items():
        # A name such as `ampere` is the site's choice, and one such as `v100` is a mistake.
        mistaken = _other_word(name, gpu) and re.search(r"\d\d", name)
        if name != gpu["model"]:
            found.append(
                finding("model", "warning" if mistaken else "ok", f"{target}'s {name} is {gpu['model']}")
            )
    sizeless = {card["model"] for card in outcome.cards if card["kind"] == "gpu" and not card["memory_bytes"]}
    if named and (others := sorted(filter(None, sizeless - named.keys()))):
        detail = f"for --gpu-mem to know {', '.join(others)} too, probe each with --gpu-model"
        found.append(finding("model", "ok", detail))
    return found


def _needed_settings(outcome: Outcome, named: Mapping[str, DeviceJson]) -> str:
    job = outcome.job
    table: dict[str, object] = {}
    for key, needed in ("gpu_memory", _memory), ("gpu_models", _aliases):
        # A key can stand only once, so its line has the entries that are there already.
        had = outcome.settings.get(key, {})
        if (whole := had | needed(named, outcome.cards)) != had:
            table[key] = whole
    if outcome.kind == "htcondor" and STATE_FOLDER in (job["reason"] or ""):
        table["shared_folder"] = False
    defaults: dict[str, object] = {
        name: value
        for name, value in outcome.options.items()
        if name in _OF_THE_SITE and outcome.settings.get("defaults", {}).get(name) != value
    }
    name = f"targets.{_key(job['target'])}"
    return "\n".join(filter(None, [_table(name, table), _table(f"{name}.defaults", defaults)]))


def _memory(named: Mapping[str, DeviceJson], cards: list[DeviceView]) -> dict[str, str]:
    """The sizes that gpuce lacks or has wrong."""
    known = {card["model"]: card["memory_bytes"] for card in cards}
    return {
        name: _as_sold(size)
        for name, gpu in named.items()
        if (size := gpu["memory_bytes"])
        and not (memory_suffices(known.get(name), size) and memory_suffices(size, known.get(name)))
    }


def _as_sold(size: int) -> str:
    """A card is sold as a little more than it reports, and meets a request for that much."""
    whole = math.ceil(size / (1 << 30))
    return f"{whole}G" if memory_suffices(whole << 30, size) else f"{size >> 20}M"


def _aliases(named: Mapping[str, DeviceJson], cards: list[DeviceView]) -> dict[str, str]:
    return {
        word: name
        for name, gpu in named.items()
        if (word := _other_word(name, gpu))
        and not re.search(r"\d\d", name)
        and not any(model_matches(word, card["model"]) for card in cards)
    }


def _table(name: str, values: Mapping[str, object]) -> str:
    lines = [f"{key} = {_value(value)}\n" for key, value in values.items()]
    return f"[{name}]\n{''.join(lines)}" if lines else ""


def _value(value: object) -> str:
    """JSON's strings and switches are TOML's too."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)
