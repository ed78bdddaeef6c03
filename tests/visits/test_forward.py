"""`gpuce forward` to a job on this machine."""

import os
import random
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpuce.system import loopback
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.visiting import ECHO, address_of, answer_for, echoing, greeted, says, started, waiting_job


def echoed(port, data):
    with greeted(port) as connection:

        def send():
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

        threading.Thread(target=send, daemon=True).start()
        return connection.makefile("rb").read()


def test_many_connections_at_once_keep_their_bytes_although_one_is_never_read(gpuce):
    job = gpuce.submit(*echoing())
    with started(gpuce, "forward", job, "--json") as forward:
        address = address_of(forward)
        port = address["port"]
        assert address["url"] == f"http://127.0.0.1:{port}/" and port != address["job_port"]
        listening = [one for one in psutil.Process(forward.pid).net_connections() if one.status == "LISTEN"]
        assert [one.laddr for one in listening] == [("127.0.0.1", port)]
        eventually(lambda: gpuce.json("ls")[0]["port"] == address["job_port"], "the port to be listed")

        with greeted(port) as stuck:
            stuck.settimeout(0.2)
            with pytest.raises(TimeoutError):
                for _ in range(1000):
                    stuck.sendall(bytes(1 << 20))
            idle = [greeted(port) for _ in range(100)]
            loads = [random.Random(seed).randbytes(4**seed) for seed in range(12)]
            with ThreadPoolExecutor(len(loads)) as pool:
                assert list(pool.map(echoed, [port] * len(loads), loads)) == loads

        gpuce("cancel", job)
        assert forward.wait() == 0
        assert f"job {job} was cancelled" in forward.stderr.read()
        for connection in idle:
            with connection:
                assert connection.recv(1) == b""


def test_it_waits_for_the_job_and_its_server_and_goes_on_to_the_next_attempt(gpuce):
    job = waiting_job(gpuce, "--retries", 1, *echoing("gate"))
    with started(gpuce, "forward", job, "--port", 0) as forward:
        assert says(forward, f"job {job} is waiting")
        gpuce.write("turn", "")
        port = int(forward.stdout.readline().strip("/\n").rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as early:
            assert says(forward, "to listen on its $GPUCE_PORT")
            gpuce.write("gate", "")
            assert early.recv(1) == b"1"
            early.sendall(b"fail")
            assert early.recv(1) == b""
        # One that is made while the first attempt is ending is closed with it.
        eventually(lambda: answer_for(gpuce, port) == "2hello", "the second attempt")


def test_it_fails_if_the_job_never_runs(gpuce):
    job = waiting_job(gpuce, "--", "true")
    with started(gpuce, "forward", job) as forward:
        assert says(forward, f"job {job} is waiting")
        gpuce("cancel", job)
        assert (forward.wait(), forward.stdout.read()) == (1, "")
    assert f"job {job} was cancelled" in gpuce.refusal("forward", job)


def test_a_port_that_cannot_be_had_is_refused(gpuce):
    job = gpuce.submit("--", "sleep", 900)
    own = eventually(lambda: gpuce.show(job)["port"], "its port")
    assert "is the job's own on this machine" in gpuce.refusal("forward", job, "--port", own)
    assert "up to 65535" in gpuce.refusal("forward", job, "--port", 65536)
    assert "always its $GPUCE_PORT" in gpuce.refusal("forward", job, "--port", "8888:8888")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "it is in use" in gpuce.refusal("forward", job, "--port", taken.getsockname()[1])


def test_the_port_answers_no_other_user(gpuce, make_driver):
    stranger = make_driver(prefix=needs.as_user(1))
    with started(gpuce, "forward", gpuce.submit(*echoing()), "--json") as forward:
        port = address_of(forward)["port"]
        assert (answer_for(stranger, port), answer_for(gpuce, port)) == ("", "1hello")
        assert says(forward, "turned away a connection")


def test_another_users_server_on_the_jobs_port_is_sent_nothing(gpuce, make_driver):
    stranger = make_driver(prefix=needs.as_user(1))
    job = gpuce.submit(*echoing("gate"))
    with started(gpuce, "forward", job, "--json") as forward:
        address = address_of(forward)
        pretence = "env", "GPUCE_ATTEMPT=X", f"GPUCE_PORT={address['job_port']}", sys.executable, "-ISc", ECHO
        with stranger.spawn(*pretence) as squatter:
            try:
                eventually(lambda: list(loopback.servers(address["job_port"])) == [("127.0.0.1", 1)])
                connection = socket.create_connection(("127.0.0.1", address["port"]))
                assert says(forward, "to listen on its $GPUCE_PORT")
            finally:
                squatter.kill()
        with connection:
            gpuce.write("gate", "")
            assert connection.recv(1) == b"1"


def test_a_server_is_found_at_whichever_address_it_has():
    with socket.create_server(("127.0.0.7", 0)) as server:
        assert ("127.0.0.7", os.geteuid()) in loopback.servers(server.getsockname()[1])


@pytest.mark.parametrize("linux", [True, False])
def test_a_connection_that_was_closed_before_it_was_accepted_is_nobodys(monkeypatch, linux):
    needs.programs("lsof")
    monkeypatch.setattr(loopback, "is_linux", lambda: linux)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            assert loopback.is_own(accepted)
        socket.create_connection(listener.getsockname()).close()
        with listener.accept()[0] as accepted:
            assert not loopback.is_own(accepted)
