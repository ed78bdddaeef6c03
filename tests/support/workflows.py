"""An environment in which gpuce stands beside the real Snakemake, Hydra and Optuna."""

import contextlib
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.lab import CACHE

CHECKOUT = Path(__file__).parents[2]


@contextlib.contextmanager
def environment(wheel=None):
    """Yields the folder of its `python` and `snakemake`. Its gpuce is that of the wheel, or else the checkout's."""
    tools = Path(sysconfig.get_path("purelib", "venv", {"base": CACHE / "workflows"}))
    if not (CACHE / "workflows/.done").exists() or not tools.exists():
        pytest.skip("needs Snakemake and Hydra, which .ci/install sets up for Debian's Python")
    with tempfile.TemporaryDirectory(prefix="gpuce-workflows-") as made:
        Path(made).chmod(0o755)
        venv.create(made, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": made}))
        # The last has gpuce's requirements. Its own .pth files are not read, so it does not bring the checkout.
        paths = [tools, sysconfig.get_path("purelib")]
        if wheel:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        else:
            paths.insert(0, CHECKOUT / "src")
        (packages / "tools.pth").write_text("".join(f"{path}\n" for path in paths))
        snakemake = Path(made, "bin/snakemake")
        snakemake.write_text(f"#!{made}/bin/python\nfrom snakemake.cli import main\nmain()\n")
        snakemake.chmod(0o755)
        yield snakemake.parent


def with_tools(driver, programs):
    """The same driver, with the programs of an `environment` on its PATH."""
    driver.environ |= {
        "PATH": f"{programs}:{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/usr/sbin",
        "XDG_CACHE_HOME": str(driver.folder / "cache"),
    }
    return driver
