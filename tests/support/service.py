"""`gpuce serve` on a free loopback port, and an issuer of WLCG tokens."""

import contextlib
import json
import re
import subprocess
import time
import uuid

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from gpuce.testing.driver import eventually

ALL_SCOPES = "compute.read compute.create compute.modify compute.cancel"


@contextlib.contextmanager
def serving(driver, *options, port=0):
    """Yields its URL. What it prints goes to `serve.log` in the driver's folder."""
    log = driver.folder / "serve.log"
    # It notes its own pid, since a prefix may put it in another PID namespace.
    script = 'echo $$ >serve.pid; exec "$@"'
    with open(log, "w") as file:
        words = "sh", "-c", script, "sh", *driver.program, "serve", "--port", port, *options
        process = driver.spawn(*words, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        eventually(lambda: "serving" in log.read_text() or process.poll() is not None, "the service")
        assert process.poll() is None, log.read_text()
        yield re.search(r"serving (\S+)", log.read_text())[1]
    finally:
        driver.execute("sh", "-c", "kill $(cat serve.pid)", status=None)
        process.wait()
        print(log.read_text())


class Issuer:
    """Its keys are in a file, which the site's settings name."""

    url = "https://issuer.example"

    def __init__(self, folder):
        self.jwks = folder / "jwks.json"
        self._generation = 0
        self.rotate()

    def rotate(self):
        self._generation += 1
        self.key = ec.generate_private_key(ec.SECP256R1())
        public = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
        self.jwks.write_text(json.dumps({"keys": [{**public, "kid": f"key{self._generation}"}]}))

    def settings(self, rules):
        issuer = f'url = "{self.url}"\naudience = ["ce"]\nvo = "dteam"\njwks = "{self.jwks}"'
        return f"[[serve.issuers]]\n{issuer}\n{rules}\n"

    def token(self, subject, key=None, **claims):
        """A claim of None is left out."""
        claims = {
            "iss": self.url,
            "sub": subject,
            "aud": "ce",
            "iat": time.time(),
            "exp": time.time() + 3600,
            "jti": str(uuid.uuid4()),
            "wlcg.ver": "1.0",
            "scope": ALL_SCOPES,
            **claims,
        }
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, key or self.key, "ES256", {"kid": f"key{self._generation}"})
