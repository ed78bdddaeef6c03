"""kubectl, aimed at one namespace of one cluster."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuce.targets.batch import CommandFailed, Shell
from gpuce.targets.batch.shell import unexpected

Object = dict[str, Any]


class Place(NamedTuple):
    """An empty field is left to kubectl.

    A native id is `NAMESPACE/JOB@CONTEXT`, so that a job is still found after its user changes context.
    """

    context: str
    namespace: str

    def kubectl(self, *words: str) -> list[str]:
        return ["kubectl", *words, *(f"--{key}={value}" for key, value in self._asdict().items() if value)]

    def get(self, shell: Shell, *words: str) -> list[Object]:
        return items(shell(*self.kubectl("get", *words, "--output=json")))

    def get_if_allowed(self, shell: Shell, *words: str) -> list[Object] | None:
        try:
            return self.get(shell, *words)
        except CommandFailed as error:
            if "(Forbidden)" not in str(error):
                raise
            return None

    @property
    def anywhere(self) -> list[str]:
        """The option that looks in every namespace, unless one is named."""
        return [] if self.namespace else ["--all-namespaces"]

    def server(self, shell: Shell) -> str | None:
        """The address that its context leads to."""
        view = self.kubectl("config", "view", "--minify", "--output=jsonpath={.clusters[0].cluster.server}")
        result = shell.run(view, ok=None)
        return None if result.returncode else result.stdout.strip().rstrip("/") or None

    def native_id(self, job: str) -> str:
        return f"{self.namespace}/{job}" + (f"@{self.context}" if self.context else "")


def locate(native_id: str) -> tuple[Place, str]:
    path, _, context = native_id.partition("@")
    namespace, _, job = path.partition("/")
    return Place(context, namespace), job


def by_place(ids: Iterable[str]) -> dict[Place, list[str]]:
    jobs = defaultdict(list)
    for place, job in map(locate, ids):
        jobs[place].append(job)
    return jobs


def items(listing: str) -> list[Object]:
    try:
        return list(json.loads(listing)["items"])
    except (ValueError, TypeError, KeyError):
        raise unexpected("kubectl", listing) from None
