"""The service's certificate, its addresses, its rights, and its word that it is ready."""

import socket
import ssl
import sys

import httpx
import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import system as systems
from tests.support.authority import Authority
from tests.support.service import serving

IN_NAMESPACE = """
ip link set lo up
"$@" 2>serve.log & trap "kill $!; wait" EXIT
until grep -q serving serve.log; do kill -0 $! || exit 1; sleep 0.1; done
for host in 127.0.0.1 [::1]; do curl -sg --noproxy '*' --cacert ca/ca.pem https://$host:8443/api/v1/health; done
"""


def test_a_renewed_certificate_is_used_by_a_service_that_cannot_read_its_key(folder):
    authority = Authority(folder / "ca")
    certificate, key = authority.issue("first")
    trusting = ssl.create_default_context(cafile=authority.file)

    def name_shown():
        with trusting.wrap_socket(socket.create_connection(address, 120), server_hostname=address[0]) as tls:
            return tls.getpeercert()["subject"][0][0][1]

    with systems.running(folder) as system, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(notices := f"\0{folder}")
        manager.settimeout(120)
        system.root.environ["NOTIFY_SOCKET"] = "@" + notices[1:]
        with serving(system.root, "--certificate", certificate, "--key", key, "--user", "sys") as url:
            assert manager.recv(100) == b"READY=1"
            service = psutil.Process(int((folder / "root/serve.pid").read_text()))
            assert {*service.uids(), *service.gids()} == {3}
            assert "Permission denied" in system.user("sys").execute("cat", key, status=1).stderr
            address = "127.0.0.1", httpx.URL(url).port
            assert name_shown() == "first"

            new_certificate, new_key = authority.issue("second")
            new_certificate.replace(certificate)
            log = folder / "root/serve.log"
            eventually(lambda: name_shown() == "first" and "keeping the last good" in log.read_text())
            new_key.replace(key)
            eventually(lambda: name_shown() == "second")
            headers = {"Authorization": "Bearer " + system.user("bin")("token", "create").stdout.strip()}
            me = httpx.get(f"{url}/api/v1/me", headers=headers, verify=trusting, trust_env=False, timeout=120)
            assert me.json()["user"] == "bin"


def test_a_certificate_that_cannot_be_used_is_named_and_not_worth_a_restart(gpuce):
    authority = Authority(gpuce.folder / "ca")
    (certificate, key), (_, other_key) = authority.issue("host"), authority.issue("other")
    for files, complaint in [
        (("lost.pem", key), "cannot read the certificate lost.pem: No such file"),
        ((certificate, "ca"), "cannot read the key ca: Is a directory"),
        ((certificate, certificate), f"{certificate} holds no private key"),
        ((certificate, other_key), f"with the key {other_key}: key values mismatch"),
    ]:
        assert (
            complaint
            in gpuce("serve", "--port", 0, "--certificate", files[0], "--key", files[1], status=78).stderr
        )


@pytest.mark.slow
def test_every_address_means_both_families(gpuce):
    needs.root()
    needs.programs("unshare", "ip", "curl")
    certificate, key = Authority(gpuce.folder / "ca").issue("host")
    gpuce("ls")  # The daemon starts outside the namespace.
    serve = sys.executable, "-m", "gpuce", "serve", "--host", "::", "--certificate", certificate, "--key", key
    said = gpuce.execute("unshare", "--net", "sh", "-fc", IN_NAMESPACE, "sh", *serve).stdout
    assert said == '{"status":"ok"}' * 2
