"""A request against some kinds of node: the type, the feature or the shards that get it its GPUs. Pure."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpuce.model.device import model_matches
from gpuce.targets.batch import Card, JobSpec, Node, Refused, site_word
from gpuce.targets.batch.inventory import is_slice, models_for, site_model
from gpuce.targets.slurm import gres
from gpuce.targets.slurm.request import Words
from gpuce.targets.slurm.settings import SlurmSettings
from gpuce.targets.slurm.site import NodeKind

_MOST_FEATURES_NAMED = 30


class Matcher:
    def __init__(self, spec: JobSpec, constraint: str, settings: SlurmSettings, target: str) -> None:
        self._spec, self._constraint = replace(spec, queue=None), constraint
        self._settings, self._target = settings, target
        self._model = site_model(spec, settings)

    def match(self, kinds: Sequence[NodeKind], where: str) -> Words:
        """Raises Refused if none of them will do. `where` names them for that message."""
        spec = self._spec
        kinds = [kind for kind in kinds if kind.features is None or _meets(kind.features, self._constraint)]
        where += " with those features" * bool(self._constraint)
        if spec.share and not (kinds := [one for one in map(_only_sharded, kinds) if one.node.cards]):
            raise Refused(
                f"--share needs Slurm's shards, and {where} shows none; leave it out to get a whole card, "
                "or add --native=--gres=shard:N if you know of some"
            )
        if not self._settings.gres:
            if not (self._model or spec.gpu_mem):
                self._models(replace(spec, gpus=0), kinds, where)
                return {}
            return self._by_feature([self._with_unknown_cards(kind) for kind in kinds], where)
        try:
            models = self._models(spec, kinds, where)
        except Refused as error:
            if any(map(self._model_feature, kinds)):
                return self._by_feature(kinds, where)
            untyped = [kind for kind in kinds if any(card.model is None for card in kind.node.cards)]
            features = sorted({one for kind in untyped for one in kind.features or ()})[:_MOST_FEATURES_NAMED]
            if features and (self._model or spec.gpu_mem):
                raise Refused(f"{error}. A model may be one of its features: {', '.join(features)}") from None
            raise
        words: Words = {"model": site_word(models[0], "the GPU model")} if models else {}
        if not (self._model or spec.gpu_mem) and spec.gpus and not has_whole_card(kinds):
            words["warnings"] = [f"{where} has only MIG slices, so the job gets a slice and not a whole card"]
        return words | self._shards(kinds, words.get("model")) if spec.share else words

    def guesses(self, features_too: bool) -> list[Words]:
        """The request as it was typed, for nodes that are not known. Raises Refused if it cannot be said."""
        if self._spec.share:
            raise Refused(
                f"{self._target} does not show its shards; ask for them with --native=--gres=shard:N"
            )
        if not (models := models_for(self._spec, None, self._settings, False, self._target)):
            return [{}]
        as_type: Words = {"model": site_word(models[0], "the GPU model")}
        as_feature: Words = {"constraint": self._with_features(models[:1])}
        return [as_type, *[as_feature] * features_too] if self._settings.gres else [as_feature]

    def _models(self, spec: JobSpec, kinds: Sequence[NodeKind], where: str) -> list[str] | None:
        nodes = [kind.node for kind in kinds for _ in range(kind.size)]
        return models_for(spec, nodes, self._settings, False, self._target, where)

    def _by_feature(self, kinds: Sequence[NodeKind], where: str) -> Words:
        """For a site that has `Gres=gpu:4 Features=v100`."""
        renamed = [self._named_by_feature(kind) for kind in kinds]
        features = {self._model_feature(kind) for kind in kinds}
        models = self._models(self._spec, renamed, where)
        words: Words = self._shards(renamed, None) if self._spec.share else {}
        if models is not None:
            words["constraint"] = self._with_features([name for name in models if name in features])
            # The feature may also be on nodes with other cards, or with slices.
            types = {
                card.model for one in kinds if self._model_feature(one) in models for card in _gpus(one.node)
            }
            if len(types) == 1 and (model := types.pop()) and not self._spec.share:
                words["model"] = model
        return words

    def _model_feature(self, kind: NodeKind) -> str | None:
        """The one that names its cards. A feature says nothing of a card where a node has several kinds."""
        types = {card.model for card in _gpus(kind.node)}
        if len(types) != 1 or is_slice(types.pop()):
            return None
        named = [
            feature
            for feature in sorted(kind.features or (), key=lambda feature: (len(feature), feature))
            if (model_matches(self._model, feature) if self._model else feature in self._settings.gpu_memory)
        ]
        sized = [feature for feature in named if self._spec.gpu_mem and self._memory(feature)]
        return next(iter(sized or named), None)

    def _memory(self, feature: str) -> int | None:
        return int(self._settings.gpu_memory.get(feature, 0)) or gres.memory_in(feature)

    def _named_by_feature(self, kind: NodeKind) -> NodeKind:
        if not (feature := self._model_feature(kind)):
            return kind
        named = {"model": feature, "memory_bytes": self._memory(feature)}
        cards = [replace(card, **named) if card.kind == "gpu" else card for card in kind.node.cards]
        return kind._replace(node=replace(kind.node, cards=cards))

    def _with_unknown_cards(self, kind: NodeKind) -> NodeKind:
        cards = [*kind.node.cards, *[Card()] * self._spec.gpus]
        return kind._replace(node=replace(kind.node, cards=cards))

    def _with_features(self, features: Sequence[str]) -> str:
        """The job's own constraint, and any one of these."""
        ours = "|".join(site_word(feature, "the feature") for feature in features)
        if not (self._constraint and ours):
            return self._constraint or ours
        # Slurm does not take parentheses within others.
        both = [
            f"({one})" if "|" in one and not re.search(r"[(\[]", one) else one
            for one in (self._constraint, ours)
        ]
        return "&".join(both)

    def _shards(self, kinds: Sequence[NodeKind], model: str | None) -> Words:
        """Enough of them on whichever card Slurm picks."""
        typed = all(name for kind in kinds for name, _, _ in gres.entries(kind.gres, gres.SHARD))
        model = model if typed else None
        needed = (
            min(math.ceil(each * (self._spec.gpu_mem or 0) / card.memory_bytes), each)
            for kind in kinds
            for card in _gpus(kind.node)
            if card.memory_bytes and model in (None, card.model) and (each := _shards_on(card, kind))
        )
        return {"model": model, "shards": max(needed, default=1)}


def has_whole_card(kinds: Sequence[NodeKind]) -> bool:
    return any(not is_slice(card.model) for kind in kinds for card in _gpus(kind.node))


def _gpus(node: Node) -> list[Card]:
    return [card for card in node.cards if card.kind == "gpu"]


def _shards_on(card: Card, kind: NodeKind) -> int:
    """Slurm deals a node's shards out evenly to the cards of their type."""
    shards = {model: count for model, count, _ in gres.entries(kind.gres, gres.SHARD)}
    model = card.model if card.model in shards else None
    return shards.get(model or "", 0) // sum(model in (None, one.model) for one in _gpus(kind.node))


def _only_sharded(kind: NodeKind) -> NodeKind:
    return kind._replace(
        node=replace(kind.node, cards=[one for one in _gpus(kind.node) if _shards_on(one, kind)])
    )


def _meets(features: frozenset[str], constraint: str) -> bool:
    """False only if it certainly does not. Counts, as in `[a*2&b*4]`, let a node have any one of the features."""
    groups = r"\([^()]*\)|\[[^\]]*\]"
    whole = "|" in re.sub(groups, "", constraint) or "*" in constraint
    clauses = [constraint] if whole else re.findall(rf"{groups}|[^&,]+", constraint)
    return all(features.intersection(re.split(r"[()\[\]&|,*]", clause)) for clause in clauses)
