"""A certificate authority for loopback."""

import subprocess

from tests.support import needs

_NEW_KEY = "-noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"


class Authority:
    """`folder` is laid out as the grid's certificate folder is."""

    def __init__(self, folder):
        needs.programs("openssl")
        self.folder, self.file = folder, folder / "ca.pem"
        folder.mkdir()
        self._openssl(
            f"req -x509 {_NEW_KEY} -keyout ca.key -out ca.pem -subj /CN=ca -addext keyUsage=keyCertSign"
        )
        self._openssl("rehash .")

    def issue(self, name, addresses="IP:127.0.0.1,IP:::1"):
        """The paths of a certificate, and of its key, which only its owner can read."""
        extensions = f"-addext subjectAltName={addresses} -addext basicConstraints=CA:FALSE"
        files = f"-CA ca.pem -CAkey ca.key -keyout {name}.key -out {name}.pem"
        self._openssl(f"req -x509 {_NEW_KEY} {files} -subj /CN={name} {extensions}")
        return self.folder / f"{name}.pem", self.folder / f"{name}.key"

    def _openssl(self, words):
        subprocess.run(["openssl", *words.split()], cwd=self.folder, check=True, capture_output=True)
