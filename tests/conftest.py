import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from gpuce.testing.driver import Driver, eventually
from tests.support import needs
from tests.support.standin import Standin, build_library

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"]
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("gpuce.testing.contract", "tests.support.packing")


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out slow and lab tests, unless a file, -k or -m names them",
    )
    parser.addoption("--all", action="store_true", help="leave nothing out, and install and start the labs")


def pytest_configure(config):
    if config.option.all:
        os.environ["GPUCE_TEST_LAB"] = "1"
    if hasattr(config, "workerinput"):
        # In a group that no shell controls, the end of one test's `run` would hang up another's stopped process.
        os.setpgid(0, 0)
    # Under nohup or in the background these are ignored, and commands would inherit that, but not a handler.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def is_quick(config):
    return config.option.quick and not (config.option.all or config.option.keyword or config.option.markexpr)


def pytest_report_header(config):
    return "the quick tests, and any that are named; --all runs the rest" if is_quick(config) else None


def pytest_collection_modifyitems(config, items):
    if not is_quick(config):
        return
    named = {(config.invocation_params.dir / word.partition("::")[0]).resolve() for word in config.args}

    def stays(item):
        return item.path in named or not (item.get_closest_marker("slow") or item.get_closest_marker("lab"))

    config.hook.pytest_deselected(items=[item for item in items if not stays(item)])
    items[:] = filter(stays, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("GPUCE_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"this run allows no skips: {report.longrepr[2]}"
    return report


@contextlib.contextmanager
def open_folder():
    """Unlike pytest's own, other users can reach it."""
    folder = Path(tempfile.mkdtemp(prefix="gpuce-test-")).resolve()
    folder.chmod(0o777)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def folder():
    with open_folder() as made:
        yield made


@pytest.fixture(scope="session")
def nvml_library():
    needs.programs("gcc")
    with open_folder() as made:
        yield build_library(made)


@pytest.fixture
def standin(nvml_library, folder):
    return Standin(nvml_library, folder)


@pytest.fixture
def make_driver(folder):
    """Makes drivers, each with its own folder and daemon. Afterwards no process of theirs may be left."""
    drivers = []

    def make(environ=None, prefix=()):
        own = folder / f"user{len(drivers)}"
        own.mkdir()
        own.chmod(0o777)
        drivers.append(Driver(own, environ, prefix))
        return drivers[-1]

    yield make
    homes = {str(driver.home) for driver in drivers}
    try:
        for driver in drivers:
            driver.close()
        eventually(lambda: not processes_of(homes), "the test's processes to end", timeout=30)
    finally:
        for process in processes_of(homes):
            with contextlib.suppress(psutil.Error):
                process.kill()


def processes_of(homes):
    return [
        p
        for p in psutil.process_iter(["environ"])
        if (p.info["environ"] or {}).get("GPUCE_HOME") in homes and p.pid != os.getpid()
    ]


@pytest.fixture
def gpuce(make_driver, standin):
    """gpuce on eight idle stand-in cards."""
    return make_driver(standin.environ)
