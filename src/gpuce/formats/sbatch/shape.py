"""A script's nodes, tasks, CPUs, memory and GPUs, as gpuce's options, which are all for each node.

Slurm can say more than those can, such as 64 tasks on however many nodes. So on Slurm the directives are passed on
as well, and the options are an estimate, which the site's limits are held against.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from gpuce.api.options import OptionName, Options
from gpuce.formats.sbatch import values
from gpuce.formats.sbatch.directives import Directive
from gpuce.formats.sbatch.values import Gres, read

MEMORY = "mem", "mem-per-cpu", "mem-per-gpu"
_COUNTS = "ntasks", "ntasks-per-gpu", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu"
_GPU_COUNTS = "gpus", "gpus-per-task", "gpus-per-node"
# The directives that each option takes the place of, when it is typed.
_OVERRIDDEN: dict[OptionName, tuple[str, ...]] = {
    "nodes": ("nodes",),
    "tasks_per_node": ("ntasks", "ntasks-per-gpu", "ntasks-per-node"),
    "cpus": ("cpus-per-task", "cpus-per-gpu"),
    "mem": MEMORY,
    "gpus": _GPU_COUNTS,
}
NAMES = frozenset({"gres"}.union(*_OVERRIDDEN.values()))


class AskedShape:
    """`typed` has the checked options that override the script, and `gres` is the site's word for GPUs."""

    def __init__(self, directives: Mapping[str, Directive], typed: Options, gres: str) -> None:
        self.said = {name: one for name, one in directives.items() if name in NAMES}
        self._gres = gres
        listed = read(self.said["gres"], values.gres_list) if "gres" in self.said else []
        # Resources such as local disk, which gpuce has no option for.
        self.other_gres = [one for one in listed if one.name != gres]
        self._gpus = {
            name: read(self.said[name], values.gpu_list) for name in _GPU_COUNTS if name in self.said
        }
        if len(listed) > len(self.other_gres):
            self._gpus["gres"] = [one for one in listed if one.name == gres]
        self.gpu_models = {one.model for entries in self._gpus.values() for one in entries}
        # The typed options that have taken the place of a directive.
        self.overridden: set[OptionName] = set()
        self._override(typed)
        # Even those that go unused here are checked, since Slurm gets them as lines of a script.
        self._counts = {name: read(self.said[name], values.count) for name in _COUNTS if name in self.said}

        self.nodes, self._most_nodes = self._nodes()
        self.tasks = self._tasks()
        self.gpus = self._gpus_per_node()
        if "ntasks-per-gpu" in self.said and "ntasks" not in self.said:
            self.tasks = max(self._count("ntasks-per-gpu") * (self.gpus or 0), 1)
        elif self._tasks_imply_gpus:
            self.gpus = math.ceil(self.tasks / self._count("ntasks-per-gpu"))

    @property
    def _tasks_imply_gpus(self) -> bool:
        return not self._gpus and self.said.keys() >= {"ntasks", "ntasks-per-gpu"}

    @property
    def mem_per_cpu(self) -> int:
        """In bytes, or 0."""
        return read(self.said["mem-per-cpu"], values.megabytes) << 20 if "mem-per-cpu" in self.said else 0

    @property
    def gpu_directive(self) -> Directive | None:
        """The one that says most directly how many GPUs a node has."""
        if self._tasks_imply_gpus:
            return self.said["ntasks-per-gpu"]
        return self.said[list(self._gpus)[-1]] if self._gpus else None

    def options(self, gpus: int) -> list[tuple[OptionName, object, Directive | None]]:
        """Each with the directive that it comes from. `gpus` is the job's count, even if the script has none."""
        found: list[tuple[OptionName, object, Directive | None]] = [
            ("nodes", self.nodes, self._first_of("nodes", "ntasks"))
        ]
        if tasks := self._first_of("ntasks-per-node", "ntasks", "ntasks-per-gpu"):
            found.append(("tasks_per_node", self.tasks, tasks))
        cpus = self._count("cpus-per-task") * self.tasks or self._count("cpus-per-gpu") * gpus
        if cpus or self.tasks > 1:
            found.append(("cpus", cpus or self.tasks, self._first_of(*_OVERRIDDEN["cpus"]) or tasks))
        if memory := self._first_of(*MEMORY):
            times = {"mem": 1, "mem-per-cpu": cpus or self.tasks, "mem-per-gpu": gpus}[memory.name]
            size = read(memory, values.megabytes) * times
            found.append(("mem", f"{size}M" if size else None, memory))
        return found

    def unbounded(self) -> list[str]:
        """The directives by which Slurm may give the job more than `options` says."""
        names = ["gres"] * bool(self.other_gres) + ["nodes"] * (self._most_nodes > self.nodes)
        names += [
            name for name in MEMORY if name in self.said and not read(self.said[name], values.megabytes)
        ]
        for_each_node = self._first_of("mem", "gpus-per-node", "ntasks-per-node") or "gres" in self._gpus
        if for_each_node and "nodes" not in self.said:
            # Slurm may spread these over several nodes, and each then gets the amounts.
            spread = {"ntasks": self._count("ntasks") > self.nodes, "gpus": self._total("gpus") > 1}
            names += [name for name, is_spread in spread.items() if is_spread]
        return names

    def forget_gpus(self) -> None:
        """For a job whose GPUs gpuce asks for in its own words."""
        for name in "gres", *_GPU_COUNTS:
            self.said.pop(name, None)
        self._gpus = {}

    def _override(self, typed: Options) -> None:
        for option in _OVERRIDDEN.keys() & typed.keys():
            if self._first_of(*_OVERRIDDEN[option]) or (option == "gpus" and self._gpus):
                self.overridden.add(option)
            for name in _OVERRIDDEN[option]:
                self.said.pop(name, None)
        said = {"nodes": typed.get("nodes"), "ntasks-per-node": typed.get("tasks_per_node")}
        self.said |= {name: Directive(name, str(value), "as typed") for name, value in said.items() if value}
        if "gpus" in typed:
            if self._tasks_imply_gpus:
                del self.said["ntasks-per-gpu"]
            model = min(self.gpu_models, key=str) if len(self.gpu_models) == 1 else None
            cards = [Gres(self._gres, model, str(typed["gpus"]))] if typed["gpus"] else []
            self._gpus = {"gres": cards} if cards else {}
            where = self.said.pop("gres").where if "gres" in self.said else "as typed"
            if entries := cards + self.other_gres:
                self.said["gres"] = Directive("gres", ",".join(map(str, entries)), where)

    def _nodes(self) -> tuple[int, int]:
        tasks, each = self._count("ntasks"), self._count("ntasks-per-node")
        if "nodes" in self.said:
            least, most = read(self.said["nodes"], values.node_range)
            return min(least, tasks or least), min(most, tasks or most)
        least = math.ceil(tasks / each) if tasks and each else 1
        return least, least

    def _tasks(self) -> int:
        return math.ceil(self._count("ntasks") / self.nodes) or self._count("ntasks-per-node") or 1

    def _gpus_per_node(self) -> int | None:
        times = {"gpus": 1 / self.nodes, "gpus-per-task": self.tasks}
        counts = [math.ceil(round(self._total(name) * times.get(name, 1), 9)) for name in self._gpus]
        return max(counts, default=None)

    def _total(self, name: str) -> int:
        amounts = [one.amount for one in self._gpus.get(name, ())]
        if not all(map(str.isdecimal, amounts)):
            raise self.said[name].refusal("a count of GPUs is a whole number")
        return sum(map(int, amounts))

    def _count(self, name: str) -> int:
        return self._counts.get(name, 0)

    def _first_of(self, *names: str) -> Directive | None:
        return next((self.said[name] for name in names if name in self.said), None)
