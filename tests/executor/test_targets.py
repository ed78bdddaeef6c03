"""Calls on each kind of target that needs no lab."""

import contextlib
import os
import stat
import sys

import pytest

from gpuce import Refused
from tests.support import system as systems
from tests.support.caller_script import files_with_the_secret, make_calls
from tests.support.hosts import StandinHosts
from tests.support.service import serving


@pytest.fixture
def hosts(folder, nvml_library):
    with contextlib.closing(StandinHosts(folder, nvml_library)) as made:
        yield made


def shares_folders(gpuce, on=None):
    program = f"import gpuce; print(gpuce.Client().shares_folders({on!r}))"
    return {"True\n": True, "False\n": False}[gpuce.execute(sys.executable, "-c", program).stdout]


@pytest.mark.parametrize("direct", [False, True])
def test_on_a_host_a_call_has_its_python_and_a_copy_of_the_project(hosts, direct):
    box, laptop = hosts.add("box"), hosts.laptop
    laptop.environ |= {"GPUCE_SERVER": box.address} if direct else {"GPUCE_TARGET": "box"}
    folder, python = make_calls(laptop, env={"PATH": f"{sys.base_prefix}/bin:/bin"})
    assert folder.startswith(str(box.home)) and python == f"{sys.base_prefix}/bin/python3"
    assert not shares_folders(laptop)
    assert files_with_the_secret(box.home)
    laptop("purge", "--all")
    assert not files_with_the_secret(box.home) and not files_with_the_secret(laptop.user_home)


@pytest.mark.parametrize("as_target", [False, True])
def test_calls_go_through_a_sites_service(hosts, as_target):
    site, laptop = hosts["ce"].there, hosts.laptop
    with serving(site) as url:
        laptop.write(laptop.user_home / "token", token := site("token", "create").stdout)
        laptop.configure(f'[targets.site]\nkind = "host"\nserver = "{url}"\ntoken_file = "~/token"')
        laptop.environ |= {"GPUCE_TARGET": "site"} if as_target else {"GPUCE_SERVER": url}
        laptop.environ["BEARER_TOKEN"] = token.strip()
        folder, _ = make_calls(laptop, env={"GPUCE_PYTHON": sys.executable})
        assert folder.startswith(str(site.home))
        laptop("purge", "--all")
        assert not files_with_the_secret(site.home) and not files_with_the_secret(laptop.user_home)


def test_on_a_site_only_its_owner_reads_or_loads_a_call(folder, standin):
    with systems.running(folder, environ=standin.environ) as site:
        ann, bob = site.user("daemon"), site.user("bin")
        make_calls(ann)
        private = {
            (one.st_uid, stat.S_IMODE(one.st_mode))
            for path in files_with_the_secret(site.state)
            for one in [path.stat()]
        }
        assert private == {(systems.USERS["daemon"], 0o600)}
        for other, program in (bob, "Client().reply(1)"), (site.root, "Executor().future(1)"):
            said = other.execute(sys.executable, "-c", f"import gpuce; gpuce.{program}", status=1).stderr
            assert "job 1 is another user's" in said
        ann("purge", "--all")
        assert not files_with_the_secret(site.state)


def test_a_target_with_no_shepherd_is_refused_by_name(make_pool, client, gpuce):
    with pytest.raises(Refused, match="the target kubernetes cannot honour an Executor's call"):
        make_pool(on="kubernetes", image="python").submit(abs, 1)
    assert client.jobs() == [] and client.shares_folders()


def test_a_host_with_a_python_at_the_same_path_keeps_its_own_packages(hosts):
    box = hosts.add("box", setup=[f"export PATH={os.path.dirname(sys.executable)}:$PATH PYTHONPATH=~/theirs"])
    (foreign := hosts.laptop.user_home / "ours").mkdir()
    if not os.geteuid():
        os.chown(foreign, 1, 1)
    call = "gpuce.Executor(on='box').submit(lambda: __import__('sys').path)"
    program = f"import gpuce; print(*{call}.result())"
    path = hosts.laptop.execute(
        sys.executable, "-c", program, env={"PYTHONPATH": str(foreign)}
    ).stdout.split()
    assert f"{box.home}/theirs" in path and (str(foreign) in path) == (foreign.stat().st_uid == os.geteuid())


def test_a_map_may_name_several_places(hosts):
    hosts.add("one"), hosts.add("two")
    hosts.connect("one", "two")
    program = "import gpuce; print(*gpuce.Executor(on=['one', 'two']).map(lambda x: -x, range(8)))"
    assert hosts.laptop.execute(sys.executable, "-c", program).stdout == "0 -1 -2 -3 -4 -5 -6 -7\n"
