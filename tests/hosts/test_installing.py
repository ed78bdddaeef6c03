"""What `gpuce host add` does on the host."""

import json
import os
import re
import shutil
import sys
import tomllib
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

import gpuce
from gpuce.connections.ssh.install import packing, wheels
from gpuce.model.errors import Unreachable
from gpuce.system.storeformat import FORMAT, format_of
from gpuce.testing.driver import eventually
from tests.conftest import open_folder
from tests.support import jobs, notlinux
from tests.support.hosts import CARDS, INSTALLED, StandinHosts
from tests.support.travel import write
from tests.upgrade.conftest import released  # noqa: F401

PYTHON = os.path.realpath(sys.executable)
ARM = {"python": "3.13", "abi": "cp313", "suffix": ".arm.so", "machine": "aarch64", "glibc": "2.28"}


@pytest.fixture(scope="module")
def installation(nvml_library):
    """Made from a laptop that lacks what only Linux has."""
    with open_folder() as folder:
        with closing(StandinHosts(folder, nvml_library)) as hosts:
            host = hosts["first"]
            hosts.laptop.program = [sys.executable, notlinux.__file__]
            add(hosts.laptop, "first")
            eventually(lambda: "ready" in hosts.laptop("host", "ls").stdout, "an answer in time")
        yield host.home / INSTALLED


@pytest.fixture
def really_installed(hosts, installation):
    """The files are hard links to those of other tests."""

    def make(name):
        shutil.copytree(installation, hosts[name].home / INSTALLED, symlinks=True, copy_function=os.link)
        return hosts[name]

    return make


def add(laptop, *words, **options):
    return json.loads(laptop("host", "add", *words, "--json", **options).stdout)


def launcher(host):
    return host.home / INSTALLED / "bin/gpuce"


def versions(host):
    return {folder.parent for folder in (host.home / INSTALLED / "versions").glob("[0-9]*/lib")}


def another_build(folder, version):
    """The command of this gpuce as it would be in another release."""
    shutil.copytree(Path(gpuce.__file__).parent, folder / "other/gpuce")
    with open(folder / "other/gpuce/__init__.py", "a") as file:
        file.write(f"__version__ = {version!r}\n")
    return ["env", f"PYTHONPATH={folder}/other", sys.executable, "-m", "gpuce"]


def without_python(host):
    """Its PATH has the usual tools and no Python, even after a login."""
    (host.folder / "bin/python3").unlink()
    for tool in "uname", "readlink", "dirname", "seq", "timeout", "grep", "sed", "tail", "env":
        (host.folder / "bin" / tool).symlink_to(shutil.which(tool))
    host.set(PATH=f"{host.folder}/bin")
    (host.home / ".profile").write_text(f"PATH={host.folder}/bin\n")


def test_a_cut_installation_leaves_nothing_and_two_at_once_leave_one(hosts, laptop):
    host = hosts["box"]
    (host.home / ".bashrc").write_text("printf 'Welcome {'\n")
    host.cut(closing=True, after=1 << 20)
    assert "was lost" in laptop("host", "add", "box", status=1).stderr
    assert not launcher(host).exists() and laptop.settings.read_text() == ""
    host.mend()

    adders = [laptop.start("host", "add", name, "box") for name in ("one", "two")]
    said = [adder.communicate() for adder in adders]
    assert [adder.returncode for adder in adders] == [0, 0], said
    assert all(f"has {CARDS} x " in stdout for stdout, _ in said)
    assert len(versions(host)) == 1 and (host.home / INSTALLED / "versions").stat().st_mode & 0o077 == 0
    table = {"kind": "host", "server": "ssh://box"}
    assert tomllib.loads(laptop.settings.read_text()) == {"targets": {"one": table, "two": table}}

    # Someone who is logged in there has the whole command, whatever their own packages are.
    (host.home / "msgspec.py").write_text("raise SystemExit('the wrong one')\n")
    host.there.program = ["env", f"PYTHONPATH={host.home}", launcher(host)]
    assert host.there.output(host.there.submit("echo", "hello")) == "hello\n"
    host.there.execute(
        launcher(host).resolve().with_name("python"), "-Ic", "import gpuce.cli.top.app, httpx, lark"
    )


@pytest.mark.parametrize("shell", ["bash", "tcsh", "fish"])
def test_adding_again_sends_nothing_in_any_shell(really_installed, laptop, shell):
    host = really_installed("box")
    host.set(SHELL=shutil.which(shell) or pytest.skip(f"needs {shell}"))
    added = add(laptop, "box")
    assert added["installation"] == {"action": "unchanged", "version": gpuce.__version__, "python": PYTHON}
    assert len(added["devices"]) == CARDS and len(host.received) < 100_000


def test_a_host_without_a_new_enough_python_is_told_what_to_do(hosts, laptop):
    without_python(host := hosts["box"])
    host.there.write("../bin/python3", "#!/bin/sh\necho 'is 3.9' >&2; exit 1\n", 0o755)
    said = laptop("host", "add", "box", status=1).stderr
    assert f"{host.folder}/bin/python3 is 3.9" in said and "conda create" in said and "--python" in said
    assert "there is no /no/python" in laptop("host", "add", "box", "--python", "/no/python", status=1).stderr
    assert laptop.settings.read_text() == "" and not (host.home / INSTALLED).exists()


def test_a_python_that_only_a_login_has_mends_an_installation_whose_own_has_gone(really_installed, laptop):
    without_python(host := really_installed("box"))
    (link := launcher(host).resolve().with_name("python")).unlink()
    link.symlink_to("/gone/python3")
    (modules := host.home / "my modules").mkdir()
    (modules / "python3").symlink_to(PYTHON)
    (host.home / ".profile").write_text(f'read answer\nPATH="{host.folder}/bin:{modules}"\n')
    assert add(laptop, "box")["installation"]["action"] == "installed"
    assert host.there.execute(launcher(host), "--version").stdout == f"gpuce {gpuce.__version__}\n"


def test_an_upgrade_ends_no_job_and_is_never_undone(really_installed, laptop, folder):
    host = really_installed("box")
    host.there.program = [launcher(host)]
    (old,) = versions(host)
    job = host.there.submit(*jobs.gated())
    jobs.lines(host.there, "started.1")

    laptop.execute(*another_build(folder, "9.0.0"), "--server", "ssh://box", "ls")
    assert host.there("--version").stdout == "gpuce 9.0.0\n"
    # The job's shepherd may be the first to start another daemon, which makes way at the next command.
    eventually(lambda: host.there("ls") and host.there.json("daemon", "status")["version"] == "9.0.0")

    def add_again_a_day_later():
        for note in (old / "nodes").iterdir():
            os.utime(note, (0, 0))
        assert add(laptop, "box")["installation"] == {"action": "kept", "version": "9.0.0", "python": PYTHON}

    add_again_a_day_later()
    assert old in versions(host)
    jobs.open_gate(host.there)
    assert (host.there.finish(job)["state"], jobs.starts(host.there, job)) == ("succeeded", 1)

    host.there("daemon", "stop")
    eventually(lambda: not host.running(old.name), "the old shepherd to end")
    (old / "nodes/login2").touch()
    add_again_a_day_later()
    assert old in versions(host)
    (old / "nodes/login2").unlink()
    add_again_a_day_later()
    assert versions(host) == {launcher(host).resolve().parents[1]}
    # A batch job's script may name it.
    host.there.execute(old / "bin/python", "-c", "import json")


def test_another_build_of_the_same_version_comes_only_with_host_add(really_installed, laptop, folder):
    host = really_installed("box")
    host.there.program = [launcher(host)]
    other, first = another_build(folder, gpuce.__version__), launcher(host).resolve()
    laptop.execute(*other, "--server", "ssh://box", "ls")
    daemon = host.there.daemon_pid()
    assert launcher(host).resolve() == first

    assert "replaced another build" in laptop.execute(*other, "host", "add", "box").stdout
    assert launcher(host).resolve() != first and host.there.daemon_pid() not in (None, daemon)


def test_the_store_of_another_installation_is_converted_only_when_told(really_installed, laptop, released):  # noqa: F811
    host = really_installed("box")
    host.there.program = released
    job = host.there.submit(*jobs.gated())
    jobs.lines(host.there, "started.1")
    (store,) = host.there.home.glob("hosts/*/store.db")

    assert "--migrate" in laptop("host", "add", "box", status=1).stderr
    assert host.there.json("daemon", "status")["version"] == "0.1.1"
    host.there("daemon", "stop")
    assert "--migrate" in laptop("--server", "ssh://box", "ls", status=1).stderr
    assert format_of(store) == 1 and host.there.show(job)["state"] == "running"

    add(laptop, "box", "--migrate")
    host.there.program = [launcher(host)]
    jobs.open_gate(host.there)
    assert (host.there.finish(job)["state"], jobs.starts(host.there, job)) == ("succeeded", 1)
    assert format_of(store) == FORMAT and not (host.home / INSTALLED / "may-migrate").exists()


def test_msgspec_for_another_machine_is_fetched_once_or_else_asked_for(folder, monkeypatch):
    if not list(wheels._fetchers(ARM, "")):
        pytest.skip("needs pip or uv")
    (index := folder / "index").mkdir()
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    for name, value in (settings | dict.fromkeys(["PIP_FIND_LINKS", "UV_FIND_LINKS"], str(index))).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))

    def publish(version, platform):
        with zipfile.ZipFile(index / f"msgspec-{version}-cp313-cp313-{platform}.whl", "w") as wheel:
            about = f"msgspec-{version}.dist-info"
            wheel.writestr("msgspec/__init__.py", platform)
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: msgspec\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
            wheel.writestr(f"{about}/RECORD", "")

    publish("0.30.0", "manylinux_2_28_x86_64")
    publish("0.30.0", "manylinux_2_34_aarch64")
    with pytest.raises(Unreachable, match=rf"cp313-manylinux\*_aarch64.whl.*Put it in {folder}/gpuce/wheels"):
        list(wheels.builds_for(ARM, "box"))
    publish("0.20.0", "manylinux_2_17_aarch64")
    assert list(wheels.builds_for(ARM, "box")) == [{"msgspec/__init__.py": b"manylinux_2_17_aarch64"}]
    shutil.rmtree(index)
    assert list(wheels.builds_for(ARM, "box")) == [{"msgspec/__init__.py": b"manylinux_2_17_aarch64"}]
    with pytest.raises(Unreachable, match="knows no msgspec"):
        list(wheels.builds_for(ARM | {"machine": "../../x"}, "box"))


def test_every_dependency_travels():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    required = dict(re.fullmatch(r"([\w-]+)(.*)", one).groups() for one in project["dependencies"])
    assert "msgspec" + required.pop("msgspec") == wheels.REQUIREMENT
    assert required.keys() == set(packing.NEEDED)


def test_what_a_dependency_comes_to_need_travels_too(folder, monkeypatch):
    needs = {
        "first": ["second [a, b] (>=1)", "absent; sys_platform == 'win32'", "unasked; extra == 'docs'"],
        "second": ["third>=1; extra == 'c' or extra == 'b'"],
        "third": ["first"],
        "unasked": [],
    }
    for name, requirements in needs.items():
        about = f"Name: {name}\nVersion: 1\n" + "".join(f"Requires-Dist: {one}\n" for one in requirements)
        module = f"{name}_space/part.py"
        write(
            folder, {f"{name}-1.dist-info/METADATA": about, f"{name}-1.dist-info/RECORD": module, module: ""}
        )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(packing, "NEEDED", ["first"])
    packed = [path.removesuffix("_space/part.py") for path in packing.own_files() if "_space/" in path]
    assert sorted(packed) == ["first", "second", "third"]
