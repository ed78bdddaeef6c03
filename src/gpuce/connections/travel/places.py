"""Where either end keeps its files."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpuce.home import Home


def own_state_folder(environ: Mapping[str, str]) -> str:
    """The user's own, also on a machine whose queue is a site's."""
    if not (home := Home(environ)).system:
        return home.base
    usual = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".local/state")
    return os.path.join(environ.get("XDG_STATE_HOME") or usual, "gpuce")
