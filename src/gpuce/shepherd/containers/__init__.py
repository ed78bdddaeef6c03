"""Running a job's program in a container.

The container gives the program its files, and hides the other devices. It shares the node's processes and
network, so the program is signalled, metered and reached as it would be without one.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from shutil import rmtree
from typing import TypedDict

from gpuce.model.attempt import ContainersSection
from gpuce.model.states import out_of_memory
from gpuce.model.users import user_name
from gpuce.shepherd import answers
from gpuce.shepherd.containers import paths
from gpuce.shepherd.containers.keeper import Keeper
from gpuce.shepherd.containers.runtime import (
    ANSWERS,
    ContainerPlan,
    Mount,
    Runtime,
    choose_runtime,
    load_runtime,
)
from gpuce.shepherd.environment import confine
from gpuce.shepherd.steps import Failure, Step
from gpuce.shepherd.undo import Undo
from gpuce.system import disk, tree
from gpuce.system.context import CHANGES

_SAMPLE_SECONDS = 1.0
_ANSWERS_STEM = f"{ANSWERS}/job"
# The node's shell need not be in the image.
_ITS_SHELL = 'for shell in "$SHELL" bash sh; do command -v "$shell" >/dev/null && exec "$shell"; done'
_SIGNALLED = range(129, 128 + signal.NSIG)


class _Removal(TypedDict):
    """What it takes to remove a container, in another process if need be."""

    runtime: str
    settings: ContainersSection
    context: str
    # None once it is known to be gone.
    name: str | None
    image: str
    scratch: str


class Container(Step):
    # A visitor may keep the runtime from removing it.
    has_had_visitors = False
    _undo: Undo | None = None
    _keeper: Keeper | None = None
    _cpu_seconds = 0.0
    _sample_at = 0.0

    def begin(self) -> None:
        attempt, order = self.attempt, self.attempt.order
        settings, environ = order["settings"]["containers"], attempt.context["environ"]
        self._runtime = choose_runtime(order["spec"], settings, environ)
        confine(attempt)
        self._plan = self._make_plan(self._runtime)
        self._facts: _Removal = {
            "runtime": self._runtime.name,
            "settings": settings,
            "context": order["context"],
            "name": self._plan.name,
            "image": self._plan.image,
            "scratch": self._plan.scratch,
        }
        self._undo = Undo(attempt, remove_container, self._facts)
        attempt.launch, attempt.container = self._run, self

    def let_in(
        self, words: list[str], variables: Mapping[str, str], terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        """In a visit's helper: the command that runs these words or a shell in the container, and its environment."""
        tree.become_subreaper(not self._runtime.leaves_services)
        with suppress(ValueError):  # A visitor's command is to be hung up on, and not killed.
            self.attempt.child_setup.remove(tree.die_with_parent)
        return self._runtime.beside(self._plan, words or ["/bin/sh", "-c", _ITS_SHELL], variables, terminal)

    def tick(self) -> float:
        # The runtime reaps the container's processes, so their CPU time is known only while they live.
        if time.monotonic() >= self._sample_at:
            if self._sample_at:
                self._cpu_seconds = max(self._cpu_seconds, self.attempt.supervisor.cpu_seconds())
            self._sample_at = time.monotonic() + _SAMPLE_SECONDS
        return self._sample_at - time.monotonic()

    def report(self) -> None:
        receipt = self.attempt.receipt
        receipt["cpu_seconds"] = max(receipt["cpu_seconds"] or 0, self._cpu_seconds)

    def end(self) -> None:
        if self._keeper:
            self._keeper.close()
        if self._undo:
            try:
                self.attempt.collect_answers()
            finally:
                self._undo.now()

    def _make_plan(self, runtime: Runtime) -> ContainerPlan:
        attempt, order = self.attempt, self.attempt.order
        spec, grant, environ = order["spec"], order["grant"], runtime.environ
        mounts = paths.job_mounts(spec.get("mount", ()), attempt.cwd, environ, attempt.folders)
        nodes, cdi = tuple(grant["nodes"]), tuple(grant["cdi"])
        # The image need not know the user, and programs such as PyTorch fail if they can find no name.
        defaults = dict.fromkeys(["USER", "LOGNAME"], user_name(os.getuid()))
        if (
            cdi
            and paths.in_cdi_specs(cdi, order["settings"]["containers"]["cdi_folders"])
            and runtime.takes_cdi()
        ):
            nodes = ()
        else:
            cdi = ()
            paths.check_nodes(nodes)
            driver = paths.driver_mounts(grant["mounts"], runtime.library_folders)
            defaults.update(paths.driver_variables(driver))
            taken = {mount.destination for mount in mounts}
            mounts += [mount for mount in driver if mount.destination not in taken]
        # It names a driver's file on the host. The image has its own drivers, and only the job's devices.
        attempt.variables.pop("OCL_ICD_VENDORS", None)
        variables = {**defaults, **attempt.environment(inherit=False)}
        del variables[CHANGES]
        # CUDA images ask for every card this way, and NVIDIA's runtime would oblige.
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
        name, temporary = f"gpuce-{order['token']}", os.environ.get("TMPDIR", "")
        scratch = os.path.join(temporary if os.path.isdir(temporary) else "/tmp", name)
        # The folder of the attempt's own files is not mounted, since it holds the submitter's environment.
        mounts.append(Mount(scratch + ANSWERS, ANSWERS))
        for outer, inner in zip(
            *(answers.paths(stem).values() for stem in (attempt.answers.own, _ANSWERS_STEM))
        ):
            variables = {key: value.replace(outer, inner) for key, value in variables.items()}
        return ContainerPlan(
            name=name,
            image=paths.image_of(spec["image"], attempt.cwd, environ),
            entrypoint=spec.get("entrypoint"),
            command=attempt.command,
            cwd=attempt.cwd,
            variables=variables,
            mounts=mounts,
            nodes=nodes,
            cdi=cdi,
            scratch=scratch,
            input="foreground" in spec or attempt.streams[0] is not None,
            terminal=all(os.isatty(stream or own) for own, stream in enumerate(attempt.streams)),
            limits=order.get("cgroup"),
        )

    def _run(self, command: list[str]) -> int:
        attempt, runtime, supervisor = self.attempt, self._runtime, self.attempt.supervisor
        plan, token, keeper = self._plan._replace(command=command), attempt.order["token"], None
        shell = runtime.shell_to_keep(plan)
        try:
            os.mkdir(plan.scratch, 0o700)
            # The scratch folder is private. In the container, the settings may name another user.
            os.mkdir(plan.scratch + ANSWERS)
            os.chmod(plan.scratch + ANSWERS, 0o777)
            attempt.answers.stem = plan.scratch + _ANSWERS_STEM
            if shell:
                keeper = self._keeper = Keeper(plan.scratch, token)
                plan = keeper.around(plan, shell)
            command, environ = runtime.command(plan)
        except OSError as error:
            raise Failure("not_started", f"cannot write in {self._plan.scratch}: {error.strerror}") from None
        supervisor.outside = (keeper or tree.Marked(token)).processes
        supervisor.keeper = keeper
        # Otherwise a client that is still pulling could start the container after the guardian's removal.
        attempt.child_setup.append(tree.die_with_parent)
        tree.become_subreaper(not runtime.leaves_services)
        try:
            # The runtime's services must not inherit the claims. The guardian holds them instead.
            status = attempt.execute(command, env=environ, close_fds=True)
        finally:
            tree.become_subreaper()
            attempt.child_setup.remove(tree.die_with_parent)
            supervisor.outside, supervisor.keeper = list, None
        if supervisor.cause is None and 0 <= status < 125 and not self.has_had_visitors:
            self._facts["name"] = None  # The runtime has seen it to its end, and removed it.
        limit, began = plan.limits and plan.limits["memory"], attempt.receipt["started_at"] or 0
        if supervisor.cause is None and limit and runtime.ran_out_of_memory(plan, began - 1):
            supervisor.cause, supervisor.message = "oom", out_of_memory(limit)
        if supervisor.cause is None and status == runtime.failure_status:
            self._report_failure(status)
        return 128 - status if status in _SIGNALLED else status

    def _report_failure(self, status: int) -> None:
        if why := self._runtime.explain(self._plan):
            raise Failure("not_started", why)
        self.attempt.warn(
            f"{self._runtime.name} exits with {status} when it cannot start a container; "
            "if the program did not run, the job's standard error says why"
        )


def remove_container(facts: _Removal) -> list[str]:
    complaint = None
    if facts["name"]:
        environ = (disk.read_json(facts["context"]) or {}).get("environ", os.environ)
        runtime = load_runtime(facts["runtime"], facts["settings"], environ)
        complaint = runtime.remove(facts["name"], facts["image"])
    _remove_scratch(facts["scratch"])
    return [complaint] if complaint else []


def _remove_scratch(scratch: str) -> None:
    """It holds the container's home, where programs such as Go leave folders that are read-only."""
    for parent, folders, _ in os.walk(scratch):
        for folder in (f"{parent}/{name}" for name in folders):
            if not os.path.islink(folder):
                with suppress(OSError):
                    os.chmod(folder, 0o700)
    rmtree(scratch, ignore_errors=True)
