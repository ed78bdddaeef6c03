"""When the daemon starts and stops."""

import pytest

from gpuce.connections.local import SocketConnection
from gpuce.testing.driver import eventually
from tests.support.damage import remove_state
from tests.support.jobs import gated, kill, open_gate, services, started


def test_one_daemon_starts_on_demand_and_leaves_when_idle(gpuce):
    assert gpuce.daemon_pid() is None and not gpuce.home.exists()
    clients = [gpuce.start("submit", *gated()) for _ in range(4)]
    assert sorted(int(client.communicate()[0]) for client in clients) == [1, 2, 3, 4]
    eventually(lambda: len(services(gpuce, "daemon")) == 1)

    gpuce.configure('[daemon]\nidle_exit = "1s"')
    gpuce("gpus")
    open_gate(gpuce)
    eventually(lambda: not any(services(gpuce, name) for name in ("daemon", "shepherd", "reader")))
    gpuce("wait", "1-4")


def test_a_daemon_whose_state_folder_is_removed_leaves(gpuce):
    gpuce("run", "--", "true")
    remove_state(gpuce)
    eventually(lambda: not services(gpuce, "daemon") and not services(gpuce, "shepherd"))
    assert not gpuce.home.exists()


def test_a_state_folder_that_cannot_be_made_is_named(gpuce):
    blocked = {"GPUCE_HOME": str(gpuce.write("file", "") / "state")}
    assert "set GPUCE_HOME" in gpuce("ls", env=blocked, status=1).stderr


@pytest.mark.slow
def test_a_wait_keeps_its_deadline_while_daemons_die_under_it(gpuce, monkeypatch):
    job = gpuce.submit(*gated())
    started(gpuce, job)
    asked = []
    exchange = SocketConnection._exchange

    def exchange_with_deaths(self, method, arguments, repeats):
        asked.append(arguments["timeout"])
        if repeats < 2:
            kill(*services(gpuce, "daemon"))
        return exchange(self, method, arguments, repeats)

    monkeypatch.setattr(SocketConnection, "_exchange", exchange_with_deaths)
    daemon = SocketConnection(gpuce.environ)
    assert daemon.wait([str(job)], timeout=0.01)["counts"] == {"running": 1}
    daemon.close()
    assert len(asked) >= 3 and asked[-1] == 0
