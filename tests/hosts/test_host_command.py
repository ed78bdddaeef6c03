"""`gpuce host` on the laptop's side."""

import json
import os
import tomllib

import pytest

from gpuce.cli.hosts import entries
from gpuce.testing.driver import eventually
from tests.support import jobs
from tests.support.hosts import CARDS
from tests.support.keyboard import at_keyboard
from tests.support.service import serving
from tests.upgrade.conftest import released  # noqa: F401

KEYS = {"kind": "host", "server": "ssh://box"}
TABLE = '[targets.box]\nkind = "host"\nserver = "ssh://box"\n'
OWN = """\
# Mine.
[targets.slurm]   # the cluster
kind = 'slurm'

# Long enough.
[defaults]
time = "4h"
"""


@pytest.fixture
def settings(folder, monkeypatch):
    """A link, as a manager of dot files makes."""
    (folder / "config.toml").symlink_to(folder / "real.toml")
    monkeypatch.setenv("GPUCE_CONFIG", str(folder / "config.toml"))
    return folder / "real.toml"


def test_the_users_text_stays_as_it_was(settings):
    settings.write_text(OWN)
    settings.chmod(0o640)
    entries.write("box", KEYS)
    assert settings.read_text() == f"{OWN}\n{TABLE}" and settings.stat().st_mode & 0o777 == 0o640

    more = 'setup = ["module load cuda"]  # for torch\n\n[targets.box.folders]\ndata = "/data"\n\n'
    settings.write_text(f"{TABLE}{more}{OWN}")
    entries.write("box", KEYS | {"server": "ssh://new"})
    assert settings.read_text() == f"{TABLE}{more}{OWN}".replace("ssh://box", "ssh://new")
    entries.delete("box")
    assert settings.read_text() == OWN


@pytest.mark.parametrize(
    "text",
    [
        "",
        '[defaults]\r\ntime = "4h"',
        'targets = {a = {kind = "slurm"}}\n',
        'targets.a.kind = "slurm"\n',
        '[targets]\na = {kind = "slurm"}\n',
        '[targets.a]\nkind = "slurm"\n[defaults]\n[targets.b]\nkind = "lsf"\n',
    ],
)
def test_any_layout_of_the_settings_gains_and_loses_a_host(settings, text):
    settings.write_bytes(text.encode())
    before = {"targets": {}} | tomllib.loads(text)
    entries.write("gpu.lab", KEYS)
    entries.write("gpu.lab", {"on": "slurm"})
    targets = before["targets"] | {"gpu.lab": KEYS | {"on": "slurm"}}
    assert tomllib.loads(settings.read_text()) == before | {"targets": targets}
    entries.delete("gpu.lab")
    assert {"targets": {}} | tomllib.loads(settings.read_text()) == before


def test_a_wrong_call_is_refused_before_any_host_is_asked(hosts, laptop):
    host = hosts["box"]
    laptop.configure(own := '[targets.big]\nkind = "slurm"\n')
    for words, cause in [
        ("add slurm box", "means something else"),
        ("add all box", "means something else"),
        ("add a,b box", "cannot name a target"),
        ("add big box", "of the kind slurm"),
        ("add box box;id", "[USER@]HOST[:PORT]"),
        ("add box --on a,b", "one target"),
        ("add site https://localhost --python python3", "nothing is installed"),
        ("remove big", "no host 'big'"),
    ]:
        assert cause in laptop.refusal("host", *words.split())
    shared = laptop.refusal("host", "add", "box", env={"GPUCE_HOME": "", "GPUCE_SYSTEM": str(laptop.home)})
    assert "--server ssh://" in shared and "GPUCE_HOME" in shared
    assert host.calls == [] and laptop.settings.read_text() == own


@pytest.mark.parametrize("timeout", ["0s", "30d"])
def test_a_timeout_that_cannot_work_is_refused(laptop, timeout):
    laptop.configure(f'{TABLE}timeout = "{timeout}"\n')
    assert "at most 1h" in laptop.refusal("host", "ls")


def test_a_target_that_the_host_lacks_is_not_added(hosts, laptop):
    hosts.installed("box")
    assert "did you mean slurm" in laptop.refusal("host", "add", "big", "--on", "slrum", "box")
    assert laptop.settings.read_text() == ""


def test_the_listing_shows_a_silent_host_beside_the_others_and_installs_nothing(hosts, laptop):
    hosts.add("up")
    hosts.add("down", timeout="1s").cut()
    bare = hosts["bare"]
    laptop.configure(laptop.settings.read_text() + TABLE.replace("box", "bare"))

    def listing():
        rows = json.loads(laptop("host", "ls", "--json").stdout)
        return rows[0]["state"] == "ready" and "did not answer" not in rows[2]["reason"] and rows

    up, down, missing = eventually(listing, "the two hosts that answer")
    assert (up["gpus"], up["free"], up["jobs"]) == (CARDS, CARDS, 0)
    assert (down["state"], down["gpus"]) == ("unreachable", None)
    assert "gpuce host add" in missing["reason"] and not list(bare.home.glob(".local/share/*"))


def test_a_host_with_unfinished_jobs_is_removed_only_by_force(hosts, laptop):
    host = hosts.add("box")
    job = laptop.submit("--on", "box", *jobs.gated())
    laptop.reach(job, "running")
    assert f"unfinished jobs ({job})" in laptop.refusal("host", "remove", "box")
    assert "unfinished jobs" in laptop.refusal("host", "add", "box", "elsewhere")

    host.cut(closing=True)
    said = laptop("host", "remove", "--force", "box").stdout
    assert "gave up 1 job," in said and "~/.local/share/gpuce" in said
    assert laptop.finish(job)["state"] != "succeeded" and "box" not in laptop.settings.read_text()


def test_a_sites_daemon_that_is_too_old_is_named_and_left_alone(hosts, laptop, released):  # noqa: F811
    if os.geteuid() != 0:
        pytest.skip("needs root")
    host = hosts.installed("box")
    site = {"GPUCE_SYSTEM": str(host.folder / "site"), "GPUCE_HOME": ""}
    host.set(**site)
    with host.there.spawn(*released, "daemon", "system", env=site) as daemon:
        try:
            eventually(lambda: list(host.folder.glob("site/hosts/*/socket")), "the site's daemon")
            assert "gpuce 0.1.1 on box is too old" in laptop("host", "add", "box", status=1).stderr
            assert daemon.poll() is None and laptop.settings.read_text() == ""
        finally:
            daemon.terminate()


def test_a_login_lets_the_daemon_go_on_after_a_refusal(hosts, laptop):
    host = hosts.add("box")
    host.cut(closing="alice@box: Permission denied (password).")
    job = laptop.submit("--on", "box", "echo", "hello")
    assert "gpuce host login box" in laptop("host", "ls").stdout
    host.mend()
    laptop("gpus", "--on", "box", status=1)
    assert laptop.show(job)["state"] == "waiting"
    laptop("host", "login", "box")
    assert laptop.output(job) == "hello\n"


def test_a_sites_service_is_added_with_nothing_installed(hosts, laptop):
    site = hosts["site"]
    with serving(site.there) as url:
        assert "token" in laptop.refusal("host", "add", "site", url)
        token = {"BEARER_TOKEN": site.there("token", "create").stdout.strip()}
        added = json.loads(laptop("host", "add", "site", url, "--json", env=token).stdout)
    assert (added["installation"], len(added["devices"]), site.calls) == (None, CARDS, [])
    assert tomllib.loads(laptop.settings.read_text()) == {"targets": {"site": KEYS | {"server": url}}}


def test_on_a_terminal_a_wrong_name_is_said_once(laptop):
    with at_keyboard(laptop, *laptop.program, "host", "add", "bxo1") as keyboard:
        assert keyboard.status() == 1
        assert keyboard.shown().count("Could not resolve") == 1
