"""How the system daemon asks about everybody's Jobs: with root's own kubeconfig, and never a user's."""

from __future__ import annotations

import dataclasses
import os

from gpuce.system import owners
from gpuce.targets.batch import CommandFailed, Refused, Shell
from gpuce.targets.kubernetes.kubectl import Place

_REMEDY = "name a kubeconfig of root's own in the target's setting root_kubeconfig"


def for_root(shell: Shell, kubeconfig: str) -> Shell:
    """With no kubeconfig kubectl believes whoever listens on localhost, and a user's can name a program to run."""
    home = owners.account(0).home
    paths = kubeconfig or shell.environ.get("KUBECONFIG") or f"{home}/.kube/config"
    if not (present := [path for path in paths.split(os.pathsep) if os.path.isfile(path)]):
        raise Refused(
            f"the site's daemon asks Kubernetes about jobs as root, but there is no {paths}; {_REMEDY}"
        )
    for path in present:
        if (found := os.stat(path)).st_uid != 0 or found.st_mode & 0o022:
            raise Refused(
                f"the site's daemon cannot trust {path}, which others than root can write; {_REMEDY}"
            )
    environ = {**shell.environ, "HOME": home, "KUBECONFIG": os.pathsep.join(present)}
    return dataclasses.replace(shell, environ=environ)


def require_sight(shell: Shell, place: Place, owners_server: str | None) -> None:
    """`place` has no namespace if jobs may go to any."""
    if (server := place.server(shell)) is None:
        raise Refused(f"root's kubeconfig has no context to ask Kubernetes with; {_REMEDY}")
    if owners_server not in (None, server):
        raise Refused(
            f"the site's daemon follows jobs only at {server}, and your context leads to "
            f"{owners_server or 'no server'}; use a context with the site's server"
        )
    try:
        place.get(shell, "pods,jobs", "--field-selector=metadata.name=gpuce", *place.anywhere)
    except CommandFailed as error:
        if "(Forbidden)" not in str(error):
            raise
        scope = (
            f"the namespace {place.namespace}"
            if place.namespace
            else "all namespaces, or in the setting namespace"
        )
        raise Refused(
            f"the site's daemon must be able to list pods and jobs in {scope}; {_REMEDY}: {error}"
        ) from None
