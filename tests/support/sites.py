"""A machine that has gpuce installed from its wheel, and on which `gpuce site init` may write anywhere."""

import contextlib
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from datetime import UTC, datetime, timedelta
from importlib import metadata
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from packaging.requirements import Requirement

from gpuce.testing.driver import Driver, eventually
from tests.support import lab, needs
from tests.support.standin import Standin

CHECKOUT = Path(__file__).parents[2]
USERS = {"alice": lab.ALICE, "bob": lab.ALICE + 1}
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OWN_FILE_SYSTEMS = """
    ip link set lo up
    for folder in /run /var/log /var/lib /var/spool; do mount -t tmpfs -o mode=755 tmpfs $folder; done
    for folder in /etc /usr/local/bin /opt; do
        mkdir -p /run/.layers$folder/upper /run/.layers$folder/work
        layers=lowerdir=$folder,upperdir=/run/.layers$folder/upper,workdir=/run/.layers$folder/work
        mount -t overlay -o $layers overlay $folder
    done
    rm -rf /etc/gpuce /etc/systemd/system/* /usr/local/bin/gpuce* /usr/local/bin/glite-ce-*
    echo ready; read closed
"""


class Machine:
    """`root` runs the installed gpuce by its full path. Users run whichever is on their PATH."""

    def __init__(self, venv, folder, standin, become):
        self.venv, self.folder, self.standin = venv, folder, standin
        self._become = become
        self.root = self.user("root")
        self.root.program = [str(venv / "bin/gpuce")]

    def user(self, name):
        """A driver with a new folder, and none of gpuce's variables."""
        own = Path(tempfile.mkdtemp(prefix=name, dir=self.folder))
        own.chmod(0o777)
        driver = Driver(own, prefix=self._become(name))
        driver.program, driver.environ = ["gpuce"], {"PATH": _PATH, "HOME": str(own)}
        return driver

    def sh(self, script, *words, **options):
        """The output of a script that root runs."""
        return self.root.execute("sh", "-ec", script, "-", *words, **options).stdout

    def init(self, *options, **more):
        """The JSON of `site init`, for a site whose daemon has the stand-in cards."""
        cards = [f"--env={name}={value}" for name, value in self.standin.environ.items()]
        return self.root.json("site", "init", *cards, *options, **more)

    def findings(self):
        """Root's `doctor`, by check."""
        return {one["check"]: one for one in self.root.json("doctor", status=None)}

    def make_certificate(self, days=365, folder="/etc/grid-security"):
        """Writes a self-signed one for localhost, and returns the options that name it."""
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        name = x509.Name.from_rfc4514_string("CN=localhost")
        validity = now - timedelta(days=30), now + timedelta(days=days)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        script = 'mkdir -p "$1"; cd "$1"; echo "$2" >hostcert.pem; umask 077; echo "$3" >hostkey.pem'
        self.sh(script, folder, certificate.public_bytes(pem).decode(), secret.decode())
        return "--certificate", f"{folder}/hostcert.pem", "--key", f"{folder}/hostkey.pem"

    def reboot(self):
        """For a guest."""
        (up := self.folder / "up").unlink()
        self.sh("systemctl reboot", status=None)
        eventually(up.exists, "the guest to boot", timeout=280)
        self.sh("systemctl is-system-running --wait", status=None)


@contextlib.contextmanager
def installed():
    """A virtual environment with the wheel, and copies of the packages that it requires."""
    needs.as_user(lab.ALICE)
    with tempfile.TemporaryDirectory(prefix="gpuce-installed-", dir="/var/tmp") as made:
        Path(made).chmod(0o755)
        venv = Path(made, "venv")

        def python(*words):
            subprocess.run([sys.executable, "-m", *words], cwd=CHECKOUT, umask=0o022, check=True)

        python("hatchling", "build", "--target=wheel", "--directory", made)
        python("venv", "--without-pip", venv)
        wheel = next(Path(made).glob("*.whl"))
        python("pip", "--python", venv / "bin/python", "install", "-q", "--no-deps", "--no-index", wheel)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
        for name in _required("gpuce", "serve"):
            package = metadata.distribution(name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                copy = shutil.copytree if package.locate_file(top).is_dir() else shutil.copy2
                copy(package.locate_file(top), packages / top)
        yield venv


@contextlib.contextmanager
def without_systemd(venv, folder, standin):
    """In namespaces, which take every process and file with them when they end."""
    needs.programs("unshare", "nsenter", "ip", "useradd")
    kinds = "--mount", "--net", "--ipc"
    command = "unshare", *kinds, "--pid", "--kill-child", "--mount-proc", "sh", "-ec", _OWN_FILE_SYSTEMS
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        enter = ["nsenter", f"--target={holder.pid}", *kinds, f"--pid=/proc/{holder.pid}/ns/pid_for_children"]
        yield Machine(
            venv, folder, standin, lambda name: enter + (needs.as_user(USERS[name]) if name in USERS else [])
        )


@contextlib.contextmanager
def under_systemd(venv, nvml_library, cgroup_version=2):
    """The guest of tests/lab/systemd.sh, with two cards. Each command of root, alice or bob is a login."""
    with lab.running("systemd", CGROUP_VERSION=str(cgroup_version)) as guest:
        share = guest.folder / "share"
        standin = Standin(nvml_library, guest.shared_folder(), count=2)
        yield Machine(venv, share, standin, lambda name: [str(guest.folder / "ssh"), name])


def _required(name, *extras):
    names = set()
    for need in map(Requirement, metadata.requires(name) or ()):
        if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            names |= {need.name.lower().replace("_", "-"), *_required(need.name, *need.extras)}
    return names
