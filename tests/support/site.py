"""A site with a system daemon, the REST service, an issuer, and a passwd file of its own."""

import contextlib
import random
import sys
from pathlib import Path

import httpx

from gpuce.testing.driver import Driver, eventually
from tests.support import needs
from tests.support import system as systems
from tests.support.service import Issuer, serving

POOL = 'account = "pool[01-02]"'
GPUCE = f"{sys.executable} -m gpuce"


class Accounts:
    """Each has a home, and a uid that no other test is likely to use. `prefix` enters a namespace that has them."""

    def __init__(self, folder, *names):
        needs.root()
        needs.programs("unshare", "mount")
        first = random.SystemRandom().randrange(1_000_000, 2_000_000_000)
        self.uids = {name: first + place for place, name in enumerate(names)}
        self._folder = folder
        self.save()
        (folder / "subuid").touch()
        script = f'for name in passwd subuid; do mount --bind {folder}/$name /etc/$name; done; exec "$@"'
        self.prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]

    def home(self, name):
        return self._folder / "home" / name

    def save(self):
        lines = [f"{name}:x:{uid}:{uid}::{self.home(name)}:/bin/sh\n" for name, uid in self.uids.items()]
        (self._folder / "passwd").write_text(Path("/etc/passwd").read_text() + "".join(lines))
        for name in self.uids:
            self.home(name).mkdir(parents=True, exist_ok=True)
            self.home(name).chmod(0o777)


class Site:
    def __init__(self, system, accounts, issuer, http):
        self.system, self.root, self.accounts, self.issuer, self.http = (
            system,
            system.root,
            accounts,
            issuer,
            http,
        )

    def user(self, name):
        (folder := self.system.folder / name).mkdir(exist_ok=True)
        folder.chmod(0o777)
        prefix = self.accounts.prefix + needs.as_user(self.accounts.uids[name])
        driver = Driver(folder, {"GPUCE_SYSTEM": str(self.system.state)}, prefix)
        del driver.environ["GPUCE_HOME"]
        return driver

    def configure(self, rules, serve=""):
        self.root.configure(f"[serve]\n{serve}\n{self.issuer.settings(rules)}")

    def subject(self, sub):
        return f"{self.issuer.url},{sub}"

    def get(self, token, path, **options):
        return self.http.get(path, headers=bearing(token), **options)

    def post(self, token, path, body=None):
        return self.http.post(path, headers=bearing(token), json=body)

    def account_of(self, sub, **claims):
        """Or else the error."""
        me = self.get(self.issuer.token(sub, **claims), "/me").json()
        return me.get("user") or me["error"]

    def submit(self, token, script, **options):
        reply = self.post(token, "/jobs", {"command": ["sh", "-c", script], "options": options})
        assert reply.status_code == 201, reply.text
        return reply.json()["id"]

    def log(self, token, job):
        return self.get(token, f"/jobs/{job}/logs/stdout").text

    def run(self, token, script, **options):
        """All that the job has printed."""
        job = self.submit(token, f"exec 2>&1\n{script}", **options)
        self.root.finish(job)
        return self.log(token, job)

    def start(self, token, script="exec sleep 900", **options):
        job = self.submit(token, f"echo started; {script}", **options)
        eventually(lambda: self.log(token, job).startswith("started"))
        return job


def bearing(token):
    return {"Authorization": f"Bearer {token.strip()}"}


@contextlib.contextmanager
def running(folder, environ, rules=POOL):
    accounts, issuer = Accounts(folder, "pool01", "pool02", "pool03", "alice", "bob"), Issuer(folder)
    with (
        systems.running(folder, issuer.settings(rules), environ, accounts.prefix) as system,
        serving(system.user("sys")) as url,
        httpx.Client(base_url=f"{url}/api/v1", timeout=120, trust_env=False) as http,
    ):
        yield Site(system, accounts, issuer, http)
    assert "Traceback" not in (folder / "system.log").read_text() + (folder / "sys/serve.log").read_text()
