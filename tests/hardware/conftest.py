"""These tests run on the stand-ins, unless GPUCE_TEST_CARD is `real`, as scripts/test-hardware makes it."""

import os
import shutil
from contextlib import closing
from typing import NamedTuple

import pytest

from gpuce.devices.machine import Machine
from gpuce.testing.driver import Driver
from tests.conftest import open_folder
from tests.hardware.bench import Bench
from tests.support import cuda
from tests.support.standin import Standin

REAL = os.environ.get("GPUCE_TEST_CARD") == "real"
_figures = []


class Cards(NamedTuple):
    """Those that the tests may use, and the variables that lead to them."""

    uuids: list[str]
    environ: dict[str, str]


def pytest_configure(config):
    config.addinivalue_line("markers", "real_card: no stand-in can show this, so it is left out on one")


def pytest_collection_modifyitems(config, items):
    if not REAL and (left_out := [item for item in items if item.get_closest_marker("real_card")]):
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter):
    if REAL and _figures:
        terminalreporter.section("seen on the card")
        terminalreporter.line("\n".join(_figures))


@pytest.fixture
def note():
    """Keeps a figure for the end of the run. Times are shown there, and never judged."""
    return lambda what, figure: _figures.append(f"{what}: {figure}")


@pytest.fixture(scope="session")
def driver_folder(nvml_library):
    with open_folder() as made:
        yield cuda.build_library(shutil.copytree(nvml_library, made, dirs_exist_ok=True))


@pytest.fixture(scope="session")
def real_cards():
    """The whole NVIDIA cards that are free at the start, among those that CUDA_VISIBLE_DEVICES allows."""
    with closing(Machine(os.environ, {})) as machine:
        machine.discover()
        allowed = [device.uuid for device in machine.visible(os.environ) if device.uuid.startswith("GPU-")]
    with open_folder() as folder, closing(Driver(folder)) as gpuce:
        rows = gpuce.json("gpus") if allowed else []
        if free := [row["uuid"] for row in rows if row["state"] == "free" and row["uuid"] in allowed]:
            return free
        said = "".join(gpuce(command, status=None).stdout for command in ("gpus", "doctor"))
    pytest.exit(f"the tests need a whole NVIDIA card that gpuce calls free\n{said}", returncode=1)


@pytest.fixture
def cards(request, folder):
    if REAL:
        yield Cards(request.getfixturevalue("real_cards"), {})
        return
    standin = Standin(request.getfixturevalue("driver_folder"), folder, count=2)
    with cuda.serving(standin, folder) as environ:
        yield Cards(standin.uuids, environ)


@pytest.fixture
def make_bench(cards, make_driver):
    # The last card, since numbering goes wrong more easily there than on the first.
    def make(prefix=(), uuid=cards.uuids[-1]):
        bench = Bench(make_driver(cards.environ, prefix), uuid)
        bench.wait_until("free")
        return bench

    return make


@pytest.fixture
def bench(make_bench):
    return make_bench()
