"""From a job's ClassAd to a submission: what JDL and BLAH have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import ceil
from typing import Any, TypeVar

from gpuce.api.options import OPTIONS, OptionName, Options
from gpuce.api.requests import GridIdentity, GridJob, SandboxRequest
from gpuce.formats.classad import MAX_CHARACTERS
from gpuce.formats.expressions import Record, Undefined
from gpuce.model import parsers
from gpuce.model.errors import Refused, suggestion

T = TypeVar("T")

# Attributes that are job options under another name.
DEVICE_OPTIONS: dict[str, OptionName] = {
    "GPUModel": "gpu_model",
    "GPUMode": "gpu_mode",
    "GPUMemory": "gpu_mem",
    "GPUVendor": "gpu_vendor",
}
CONTAINER_OPTIONS: dict[str, OptionName] = {
    "ContainerImage": "image",
    "ContainerRuntime": "runtime",
    "ContainerMounts": "mount",
}
_MAX_WARNINGS = 20


class Translation:
    """Reads checked values from an ad, and gathers the submission that they make."""

    def __init__(self, ad: Record, spelling: dict[str, str]) -> None:
        self.ad = ad
        self.options: Options = {"clean_env": True}
        self.warnings: list[str] = []
        # The attribute behind each option and part of the sandbox, so that a refusal can use the submitter's own word.
        self._spelling = dict(spelling)
        self._known: set[str] = set()

    def get(self, attribute: str, parse: Callable[[Any], T]) -> T | None:
        """None if it is absent or empty."""
        items = self._items(attribute, parse, many=False)
        return items[0] if items else None

    def text(self, attribute: str) -> str | None:
        return self.get(attribute, parsers.text)

    def each(self, attribute: str, parse: Callable[[Any], T]) -> list[T]:
        """A list's items. A single value is a list of one."""
        return self._items(attribute, parse, many=True)

    def has(self, attribute: str) -> bool:
        """Whether it is there and not empty, whatever its value."""
        self.accept([attribute])
        return not self._is_empty(attribute)

    def accept(self, attributes: Iterable[str]) -> None:
        """Counts them as known."""
        self._known.update(attributes)

    def set(self, option: OptionName, attribute: str, value: object) -> None:
        if value is not None:
            self.options[option], self._spelling[option] = value, attribute

    def copy(self, attributes: dict[str, OptionName]) -> None:
        for attribute, name in attributes.items():
            option = OPTIONS[name]
            if values := self._items(attribute, _checked_by(option.parse), option.many):
                self.set(name, attribute, values if option.many else values[0])

    def read_devices(self, least: int) -> None:
        self.copy(DEVICE_OPTIONS | CONTAINER_OPTIONS)
        self.options["gpus"] = int(any(name in self.options for name in DEVICE_OPTIONS.values()))
        self.set("gpus", "GPUNumber", self.get("GPUNumber", parsers.whole(least)))
        self.set("mics", "MICNumber", self.get("MICNumber", parsers.whole(least)))

    def read_cores(self, *totals: str) -> None:
        """`totals` are the names for the number of cores on all nodes together. The first that is there counts."""
        count = parsers.whole(1)
        given = [(name, cores) for name in totals if (cores := self.get(name, count))]
        name, total = given[0] if given else (totals[0], None)
        each, hosts = self.get("SMPGranularity", count), self.get("HostNumber", count)
        if self.get("WholeNodes", parsers.switch):
            raise Refused(
                "WholeNodes: gpuce reserves cores, not whole nodes; ask for all of a node's with SMPGranularity"
            )
        if each and hosts:
            raise Refused(f"SMPGranularity and HostNumber exclude each other; give one, and {name}")
        if hosts and total and hosts > total:
            raise Refused(f"HostNumber: {hosts} hosts cannot share the {total} cores of {name}")
        if each:
            self.set("cpus", "SMPGranularity", each)
            self.set("nodes", f"{name} above SMPGranularity", ceil((total or each) / each))
        else:
            self.set("cpus", name, total and ceil(total / (hosts or 1)))
            self.set("nodes", "HostNumber", hosts)

    def parts(self, command: list[str], sandbox: SandboxRequest, identity: GridIdentity) -> GridJob:
        """The submission, with a warning for each attribute that nothing has asked for."""
        known, seen = {name.lower() for name in self._known}, set()
        for name in self.ad.names:
            if len(self.warnings) >= _MAX_WARNINGS:
                self.warnings.append("further warnings are left out")
                break
            if name.lower() in seen:
                self.warnings.append(f"{name} is given more than once, and the last counts")
            elif name.lower() not in known and not (self._is_empty(name) or self.ad.was_used(name)):
                meant = suggestion(name[:60], sorted(self._known))
                self.warnings.append(f"{name[:60]} is not a known attribute, and has no effect{meant}")
            seen.add(name.lower())
        return {
            "command": command,
            "options": self.options,
            "sandbox": sandbox,
            "identity": identity,
            "spelling": self._spelling,
            "warnings": self.warnings,
        }

    def _is_empty(self, attribute: str) -> bool:
        node = self.ad.nodes.get(attribute.lower())
        return node is None or node.children in ([], ['""'])

    def _items(self, attribute: str, parse: Callable[[Any], T], many: bool) -> list[T]:
        if not self.has(attribute):
            return []
        try:
            value = self.ad.get(attribute)
            items = value if many and isinstance(value, list) else [value]
            if sum(len(item) for item in items if isinstance(item, str)) > MAX_CHARACTERS:
                raise ValueError(f"its items come to more than the limit of {MAX_CHARACTERS >> 10} KiB")
            return [parse(_plain(item)) for item in items if item not in ("", Undefined())]
        except ValueError as error:
            raise Refused(f"{attribute}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Undefined):
        raise ValueError(f"{value.name} is not defined; if it is text, put it in double quotes")
    if isinstance(value, list | Record):
        raise ValueError("a list or a record cannot stand here")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _checked_by(parse: Callable[[object], object]) -> Callable[[T], T]:
    """Options travel as they were typed, and the daemon parses them."""

    def check(value: T) -> T:
        parse(value)
        return value

    return check
