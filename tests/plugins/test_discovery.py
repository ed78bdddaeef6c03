"""The plug-ins come with gpuce, however it is installed, and stay out of the way of those who do not use them."""

import subprocess
import sys

import pytest

from tests.support import workflows

PROBE = """
import sys
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

launchers = {plugin.__name__ for plugin in Plugins.instance().discover()}
assert "GpuceLauncher" in launchers and "gpuce.yaml" in ConfigStore.instance().list("hydra/launcher")
assert ExecutorPluginRegistry().is_installed("gpuce")
assert not {"gpuce.client", "cloudpickle", "msgspec"} & sys.modules.keys()
print(sys.modules["gpuce"].__file__)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_both_tools_find_their_plug_in_without_loading_the_client(folder, kind):
    build = f"from hatchling import build; build.build_{kind}({str(folder)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=workflows.CHECKOUT, check=True)
    (wheel,) = folder.glob("*.whl")
    with workflows.environment(wheel) as programs:
        found = subprocess.check_output([programs / "python", "-c", PROBE], cwd=folder, text=True)
        assert found.startswith(str(programs.parent if kind == "wheel" else workflows.CHECKOUT))
        # A file there would hide every other plug-in of Hydra's.
        assert not list(programs.parent.rglob("hydra_plugins/__init__.py"))
