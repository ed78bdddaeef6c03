"""Starting gpuce's own Python processes, with gpuce's own packages.

PYTHONPATH and ~/.local belong to the user's programs, and may hold other releases of what gpuce needs. They
are searched last rather than left out, since a plug-in or a dependency may be installed only there.
"""

from __future__ import annotations

import os
import sys

from gpuce.system.localtext import for_daemon

# The folder that holds the package. On a batch node it is a zipapp.
_INSTALLED_IN = os.path.abspath(f"{__file__}/../../..")


def python_command(module: str, function: str = "main", *, site: bool = False) -> list[str]:
    """The command that calls a function of this very installation, whatever the environment says.

    `site` also runs the installation's `.pth` files, which take time, and which only plug-ins may need.
    """
    own = _own_folders()
    others = [entry for entry in sys.path if entry not in own and _is_for_packages(entry)]
    path = for_daemon(own + others)
    program = f"import sys; sys.path[:] = {path!a}; from {module} import {function} as f; sys.exit(f())"
    return [sys.executable, "-I" if site else "-IS", "-X", "utf8", "-c", program]


def missing_installation() -> str | None:
    """Why `python_command` would fail, if the installation has been removed or moved since this process began."""
    for path in sys.executable, _INSTALLED_IN if os.path.isfile(_INSTALLED_IN) else __file__:
        if not os.path.exists(path):
            return (
                f"the installation of gpuce that is running has been removed ({path} is gone). "
                "Install gpuce again, and run `gpuce daemon stop`"
            )
    return None


def laptops_installation() -> str | None:
    """The folder with all its versions, if a laptop has installed this gpuce over SSH."""
    version = os.path.abspath(f"{_INSTALLED_IN}/../../..")
    root, versions = os.path.split(os.path.dirname(version))
    return root if versions == "versions" and os.path.exists(f"{version}/record.json") else None


def prefer_own_packages() -> None:
    """For a process that the user started."""
    own = _own_folders()
    sys.path[:] = own + [entry for entry in sys.path if entry not in own]


def restore_locale() -> None:
    """Python sets LC_CTYPE for itself where there is no locale. What we start must not inherit that."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with open("/proc/self/environ", "rb") as file:
            given = [one for one in file.read().split(b"\0") if one.startswith(b"LC_CTYPE=")]
        del os.environ["LC_CTYPE"]
        if given:
            os.environb[b"LC_CTYPE"] = given[0].partition(b"=")[2]


def _own_folders() -> list[str]:
    """The standard library, the folder that gpuce is in, and the interpreter's own packages, in that order."""
    if sys.flags.isolated:
        folders = [*sys.path, _INSTALLED_IN]  # Only gpuce and the interpreter have had a say.
    else:
        library = os.path.dirname(os.__file__)
        standard = [entry for entry in sys.path if entry == library or entry.endswith("/lib-dynload")]
        packages = sys.modules["site"].getsitepackages() if "site" in sys.modules else []
        folders = [*standard, _INSTALLED_IN, *(entry for entry in sys.path if entry in packages)]
    return list(dict.fromkeys(folders))


def _is_for_packages(entry: str) -> bool:
    """Python also searches the folder of its script, or the one that it works in, without being asked."""
    asked = map(os.path.normpath, os.environ.get("PYTHONPATH", "").split(":"))
    unasked = os.path.realpath("/proc/self/cwd"), os.path.dirname(os.path.realpath(sys.argv[0]))
    return os.path.isabs(entry) and (entry in asked or entry not in unasked)
