"""Where a request can run, and in what words. What the site does not tell is left to Slurm.

Nothing that fits the nodes in sight costs a further question. For the rest, `sbatch --test-only` is asked before any
refusal, since it knows the nodes that are hidden and what the site's plug-ins do.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from math import inf

from msgspec.structs import replace

from gpuce.model.errors import suggestion
from gpuce.model.units import counted, format_duration
from gpuce.targets.batch import CommandFailed, JobSpec, Refused, Shell
from gpuce.targets.batch.inventory import is_slice
from gpuce.targets.batch.shell import NotInstalled
from gpuce.targets.slurm import nodes, request
from gpuce.targets.slurm.commands import is_unanswered, items
from gpuce.targets.slurm.matching import Matcher, has_whole_card
from gpuce.targets.slurm.nodes import Partition
from gpuce.targets.slurm.request import Words
from gpuce.targets.slurm.settings import SlurmSettings
from gpuce.targets.slurm.site import (
    NodeKind,
    SlurmSite,
    a_qos_lifts_limits,
    longest_of_qos,
    usual_account_and_qos,
)

# Each is a question to the controller.
_MOST_TRIALS = 24
_SHAPING = r"nodes|nodelist|nodefile|ntasks.*|cpus-per-.*|mem|mem-per-.*"


def unchecked(spec: JobSpec, settings: SlurmSettings, target: str) -> Words:
    """For a dry run that cannot reach Slurm."""
    judged, options = _as_judged(spec, settings), request.options(spec, {})
    words = request.common_words(spec, {}, settings)
    try:
        return words | Matcher(judged, options.get("constraint", ""), settings, target).guesses(False)[0]
    except Refused as error:
        typed = Matcher(
            replace(judged, gpu_mem=None, share=False), options.get("constraint", ""), settings, target
        )
        return words | typed.guesses(False)[0] | {"warnings": [str(error)]}


def _as_judged(spec: JobSpec, settings: SlurmSettings) -> JobSpec:
    """Without what the job says in Slurm's own words, which are for Slurm to judge."""
    options = request.options(spec, {})
    if not spec.gpus or request.asks_for_gpus(spec, settings):
        spec = replace(spec, gpus=0, gpu_model=None, gpu_mem=None, share=False)
    if spec.shaped_by_script or any(re.fullmatch(_SHAPING, name) for name in options):
        spec = replace(spec, nodes=1, cpus=None, mem=None)
    return spec


class Judge:
    def __init__(
        self, shell: Shell, site: SlurmSite, spec: JobSpec, settings: SlurmSettings, target: str
    ) -> None:
        self._shell, self._site, self._spec = shell, site, spec
        self._settings, self._target = settings, target
        self._options = request.options(spec, shell.environ)
        self._judged = _as_judged(spec, settings)
        self._matcher = Matcher(self._judged, self._options.get("constraint", ""), settings, target)
        self._common = request.common_words(spec, shell.environ, settings)
        self._named = items(self._options.get("partition", ""))
        self._reservations = items(self._options.get("reservation", ""))
        # Where the job goes as it stands.
        self._here = self._named or self._reserved() or site.default
        self._trials = 0
        self._slurms_refusal = ""

    def words(self) -> Words:
        """Raises Refused for a job that would never run."""
        try:
            words = self._match(self._here)
        except Refused as shortfall:
            words = self._find_a_way(shortfall)
        warnings = [*words.get("warnings", []), *self._check_limits(words)]
        limit: Words = {"max_array": most} if (most := self._site.max_array) else {}
        return self._common | words | limit | {"warnings": warnings}

    def longest_time(self) -> float | None:
        """What its partition and its QoS allow, as far as the site tells."""
        words, listed = self.words(), self._site.partitions or {}
        names = [words["partition"]] if "partition" in words else self._here
        partitions = [(listed[name].most_seconds if name in listed else None) or inf for name in names]
        longest = min(max(partitions, default=inf), longest_of_qos(self._shell, self._account_and_qos["Qos"]))
        return None if longest == inf else longest

    def _reserved(self) -> list[str]:
        """A reservation brings its own partition, which may be any if the site does not tell."""
        if not self._reservations:
            return []
        told = nodes.reserved(self._shell, self._site.cluster, self._reservations)
        return list(self._site.partitions or ()) if told is None else told

    def _kinds(self, partitions: Sequence[str]) -> list[NodeKind]:
        return [kind for kind in self._site.kinds if not set(partitions).isdisjoint(kind.node.queues or ())]

    def _match(self, partitions: Sequence[str]) -> Words:
        only = len(partitions) == 1 and len(self._site.partitions or ()) > 1
        where = f"the partition {partitions[0]}" if only else self._target
        return self._matcher.match(self._kinds(partitions), where)

    def _find_a_way(self, shortfall: Refused) -> Words:
        """For a job that fits none of the nodes that are in sight where it would go."""
        site, judged = self._site, self._judged
        certain = site.knows(self._here)
        fitting: dict[str, Words] = {}
        for partition in self._others:
            with suppress(Refused):
                fitting[partition.name] = self._match([partition.name])
        try:
            guesses = self._matcher.guesses(features_too=not site.knows([*self._here, *self._other_names]))
        except Refused as error:
            guesses, shortfall = [], shortfall if certain else error
        # Slurm would count slices as cards.
        if judged.gpus and not judged.gpu_model and self._has_slices(self._here):
            guesses = []

        if not (fitting and certain and not site.may_rewrite_jobs):
            ways = [*fitting.values(), *guesses]
            for number, words in enumerate(ways):
                if words not in ways[:number] and self._lands_in(words) is not None:
                    return words
        for name in self._other_names:
            if not site.knows([name]):
                ways = [fitting.pop(name)] if name in fitting else guesses
                taken = (words for words in ways if self._lands_in(words | {"partition": name}) is not None)
                if (found := next(taken, None)) is not None:
                    fitting[name] = found
        if fitting:
            return self._choose(fitting)
        if judged.gpus and self._settings.gres and site.lacks(self._settings.gres):
            raise self._refusal(self._without_gres())
        if guesses and not certain:
            return guesses[0]
        raise self._refusal(self._explain(shortfall))

    def _has_slices(self, partitions: Sequence[str]) -> bool:
        return any(is_slice(card.model) for kind in self._kinds(partitions) for card in kind.node.cards)

    @cached_property
    def _others(self) -> list[Partition]:
        """Those to which gpuce may send a job that names none."""
        if self._named or self._reservations or self._spec.shaped_by_script or self._site.partitions is None:
            return []
        shown = nodes.partitions(self._shell, self._site.cluster, hidden=False) or {}
        others = [one for one in shown.values() if one.is_open and not one.is_default]
        return [one for one in others if self._is_permitted(one) is not False]

    @property
    def _other_names(self) -> list[str]:
        return [one.name for one in self._others]

    @cached_property
    def _account_and_qos(self) -> dict[str, str]:
        account, qos = usual_account_and_qos(self._shell, self._site, self._options.get("account"))
        return {"Accounts": account, "Qos": self._options.get("qos", qos)}

    def _is_permitted(self, partition: Partition) -> bool | None:
        """Slurm takes a job that its partition forbids, and lets it wait for ever.

        None is doubtful: the job's account may be below one that is allowed, or it may name another QoS.
        """
        for what, allowed in partition.allowed.items():
            if partition.denied[what] and self._account_and_qos[what] in partition.denied[what]:
                return False
            if allowed != ["ALL"] and self._account_and_qos[what] not in allowed:
                return None
        return True

    def _choose(self, fitting: dict[str, Words]) -> Words:
        choices = [one for one in self._others if one.name in fitting]
        for better in (
            self._is_permitted,
            lambda one: not self._past_limit(one),
            lambda one: self._judged.gpu_mem or has_whole_card(self._kinds([one.name])),
        ):
            choices = list(filter(better, choices)) or choices
        if len(choices) == 1 and self._is_permitted(choices[0]):
            return fitting[choices[0].name] | {"partition": choices[0].name}
        default = (
            f"the default partition, {self._here[0]}, cannot" if self._here else "no default partition can"
        )
        names = ", ".join(one.name for one in choices)
        if self._is_permitted(choices[0]):
            those = f"{names} can; choose one with --queue"
        else:
            those = f"only certain accounts or QoS may use {names}; if yours may, choose one with --queue"
        raise self._refusal(
            f"{default} run the job, and {those}, or for all jobs under [targets.{self._target}.defaults]: "
            f'queue = "{choices[0].name}"'
        )

    def _without_gres(self) -> str:
        others = items(self._site.config.get("GresTypes", ""))
        others = [name for name in others if not self._site.lacks(name)]
        named = f"If one of {', '.join(others)} stands for GPUs, set `gres` to that. " if others else ""
        return (
            f"no node of {self._target} has the generic resource {self._settings.gres!r}. {named}"
            "If the site gives whole nodes with their cards, name their partition with --queue, "
            f'and add under [targets.{self._target}]: gres = ""'
        )

    def _explain(self, shortfall: Refused) -> str:
        listed = self._site.partitions or {}
        if listed and self._named and not any(name in listed for name in self._named):
            shown = sorted(nodes.partitions(self._shell, self._site.cluster, hidden=False) or listed)
            close = suggestion(self._named[0], shown) or f"; it has {', '.join(shown)}"
            return f"{self._target} has no queue {self._named[0]!r}{close}"
        if self._others:
            try:
                self._match([*self._here, *self._other_names])
            except Refused as everywhere:
                return str(everywhere)
        return str(shortfall)

    def _refusal(self, why: str) -> Refused:
        """With whatever Slurm or the site had to add."""
        said = self._slurms_refusal
        bare = re.fullmatch(r"allocation failure: Requested node configuration is not available|", said)
        return Refused(why if bare else f"{said}\n{why}")

    def _lands_in(self, words: Words) -> str | None:
        """The partition in which Slurm would start the job, as far as it says, or None if it would not."""
        self._trials += 1
        if self._trials > _MOST_TRIALS:
            return None
        command = request.trial(self._spec, self._common | words, self._settings)
        try:
            answer = request.for_sbatch(self._shell, self._spec).run(command)
        except CommandFailed as error:
            if isinstance(error, NotInstalled) or is_unanswered(error):
                raise
            self._slurms_refusal = self._slurms_refusal or str(error)
            return None
        landed = re.search(r" in partition (\S+)\s*\Z", answer.stderr)
        return landed[1] if landed else ""

    def _past_limit(self, partition: Partition) -> str | None:
        if partition.most_seconds and (self._spec.time or 0) > partition.most_seconds:
            return f"the partition {partition.name} allows at most {format_duration(partition.most_seconds)}"
        count = self._spec.nodes if self._spec.shaped_by_script else self._judged.nodes
        if partition.most_nodes and count > partition.most_nodes:
            return f"the partition {partition.name} allows at most {partition.most_nodes} nodes"
        # Other jobs have been matched against its nodes.
        if self._spec.shaped_by_script and partition.total_nodes and count > partition.total_nodes:
            return f"the partition {partition.name} has only {counted(partition.total_nodes, 'node')}"
        return None

    def _past_limits(self, names: Sequence[str]) -> str | None:
        listed = self._site.partitions or {}
        complaints = [self._past_limit(listed[name]) if name in listed else None for name in names]
        return complaints[0] if complaints and all(complaints) else None

    def _check_limits(self, words: Words) -> list[str]:
        """Slurm accepts too much time or too many nodes, and lets the job wait for ever. Returns warnings."""
        complaint = self._past_limits([words["partition"]] if "partition" in words else self._here)
        if not complaint or self._options.keys() & {"time", "time-min"}:
            return []
        own_words = (
            self._spec.native or self._spec.shaped_by_script or self._options.keys() & {"qos", "reservation"}
        )
        if own_words or self._site.may_rewrite_jobs or a_qos_lifts_limits(self._shell):
            # A trial fails for too many nodes, although sbatch takes the job.
            if (partition := self._lands_in(words)) is not None:
                complaint = self._past_limits([partition])
            return [f"{complaint}, so the job waits for ever unless the site lifts that"] if complaint else []
        raise Refused(
            f"{complaint}, so the job would wait for ever; give a lower --time or --nodes, or another --queue"
        )
