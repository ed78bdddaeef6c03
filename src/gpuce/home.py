"""Where things are in the state folder.

ids/, keys/             shared by all hosts that mount the folder
jobs/SHARD/ID/          a job's logs and receipts
submissions/SHARD/ID/   what a submission's jobs share, under the id of the first
exported/UID            a link to a user's folder on the site's export; see `system.export`
hosts/INSTANCE/         one daemon's store, socket and log
pretend/                the same again, for pretend GPUs
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpuce.model.errors import GpuceError, Refused
from gpuce.system.disk import on_network

# Points to the system daemon's state folder, once there has been one.
SYSTEM_LINK = "/run/gpuce"
# The same, made by `site init`. It outlasts a reboot, so a queue that fails to start is not taken for no queue.
SITE_LINK = "/etc/gpuce/state"
SYSTEM_STATE = "/var/lib/gpuce"
# In the folder of a daemon inside a batch job: a link whose text is that job's id.
OUTER_JOB = "outer-job"
# In a host's folder: an empty file for each name that the folder has had.
FORMER_NAMES = "former-names"
# In a host's folder if the host reaches it over a network. The file server sees a local folder, and must not adopt it.
ON_NETWORK = "on-network"
# For each batch system, the variables that tell one of its jobs from another. The first is always set.
_ALLOCATIONS = (
    ("SLURM_JOB_ID",),
    ("PBS_JOBID",),
    ("LSB_JOBID", "LSB_JOBINDEX"),
    ("SGE_JOB_SPOOL_DIR",),
    ("_CONDOR_JOB_AD",),
)


class Home:
    """The state folder that an environment names. Making one reads nothing there, since a file server may stall."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self.pretend = environ.get("GPUCE_PRETEND", "") not in ("", "0")
        private = environ.get("GPUCE_HOME") or self.pretend or _allocation(environ)
        shared = None if private else environ.get("GPUCE_SYSTEM") or _published()
        # It is the folder of the machine's one queue, whose daemon root runs.
        self.system = shared is not None
        self.base = os.path.abspath(
            shared or environ.get("GPUCE_HOME") or _by_xdg(environ, "STATE", ".local/state")
        )
        self.root = os.path.join(self.base, "pretend") if self.pretend else self.base
        self.hosts = os.path.join(self.root, "hosts")
        self._allocation = _allocation(environ)
        self.in_allocation = bool(self._allocation)
        self._first_name = self.current_name()
        self.use(self._first_name)

    def current_name(self) -> str:
        """A daemon inside an allocation ends with it and sees only its devices, so it has a queue of its own."""
        return os.uname().nodename + self._allocation

    def use(self, instance: str) -> None:
        self.instance = instance
        self.local = os.path.join(self.hosts, instance)
        self.store = os.path.join(self.local, "store.db")
        # A daemon that stops on purpose removes it. One that is left behind calls for another daemon.
        self.socket = os.path.join(self.local, "socket")
        self.log = os.path.join(self.local, "daemon.log")

    def find_queue(self) -> bool:
        """Uses the queue under the name that the host had when this was made, or else its present name.

        False if that name has none yet.
        """
        for name in dict.fromkeys((self._first_name, self.current_name())):
            self.use(name)
            if os.path.exists(self.store):
                return True
        return False

    def adoptable_queue(self) -> str | None:
        """The only host's queue on a local file system. It is ours unless another host's daemon serves it."""
        if self._allocation or not os.access(self.hosts, os.R_OK):
            return None
        queues = [name for name in os.listdir(self.hosts) if "+" not in name and self._has_queue(name)]
        if (
            len(queues) != 1
            or on_network(self.hosts)
            or os.path.exists(f"{self.hosts}/{queues[0]}/{ON_NETWORK}")
        ):
            return None
        return queues[0]

    def is_own(self, instance: str) -> bool:
        """Whether a name in `ids/` or `keys/` stands for this queue. A former name may since have got its own."""
        if instance == self.instance:
            return True
        return os.path.isfile(f"{self.local}/{FORMER_NAMES}/{instance}") and not self._has_queue(instance)

    def job_folder(self, job_id: int) -> str:
        return f"{self.root}/jobs/{job_id // 1000}/{job_id}"

    def submission_folder(self, first_id: int) -> str:
        return f"{self.root}/submissions/{first_id // 1000}/{first_id}"

    def context_file(self, first_id: int, tag: str = "") -> str:
        """Jobs whose variables have been changed have a file with a tag."""
        return f"{self.submission_folder(first_id)}/context.json" + f".{tag}" * bool(tag)

    def export_link(self, uid: int) -> str:
        return f"{self.root}/exported/{uid}"

    def create(self) -> None:
        if self.system and os.geteuid() == 0 and on_network(self.base) and not _root_has_rights(self.base):
            raise Refused(
                f"root has no rights in {self.base}, as on an export with root_squash. Keep the state folder on a "
                "local disk, and name a folder on the export with `gpuce site init --shared-folder DIR`, "
                "or as `shared_folder` under [system] in the site's settings"
            )
        for folder in self.base, self.local:
            os.makedirs(folder, mode=0o711 if self.system else 0o700, exist_ok=True)
        if self.system:
            # Users look for the daemon's socket here when the host has been renamed.
            os.chmod(self.hosts, 0o755)

    def _has_queue(self, instance: str) -> bool:
        return os.path.exists(f"{self.hosts}/{instance}/store.db")


def _root_has_rights(folder: str) -> bool:
    """Whether root can make something there, or as near to there as exists, that stays root's."""
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    try:
        os.mkdir(probe := f"{folder}/.gpuce-{os.urandom(8).hex()}", 0o700)
    except OSError as error:
        return not isinstance(error, PermissionError)
    owner = os.stat(probe).st_uid
    os.rmdir(probe)
    return owner == 0


def _published() -> str | None:
    return next((os.readlink(link) for link in (SYSTEM_LINK, SITE_LINK) if os.path.islink(link)), None)


def user_settings_file(environ: Mapping[str, str]) -> str:
    return os.path.abspath(
        environ.get("GPUCE_CONFIG") or _by_xdg(environ, "CONFIG", ".config") + "/config.toml"
    )


def _by_xdg(environ: Mapping[str, str], kind: str, under_home: str) -> str:
    if folder := environ.get(f"XDG_{kind}_HOME"):
        return os.path.join(folder, "gpuce")
    home = environ.get("HOME") or os.path.expanduser("~")
    if home == "~" or (home == "/" and os.getuid() != 0):
        # A uid with no passwd entry, as in a container, has no home of its own.
        home = _own_folder(f"/tmp/gpuce-{os.getuid()}")
    return os.path.join(home, under_home, "gpuce")


def _own_folder(path: str) -> str:
    """Anyone can make a name in /tmp, and a state folder is trusted with its user's secrets."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        if os.lstat(path).st_uid != os.getuid():
            raise GpuceError(f"you have no home folder, and {path} is another user's; set HOME") from None
    except OSError:
        pass  # Then it holds no settings, and making the state folder will say what is wrong.
    return path


def _allocation(environ: Mapping[str, str]) -> str:
    for names in _ALLOCATIONS:
        if names[0] in environ:
            value = "-".join(environ[name] for name in names if name in environ)
            return "+" + "".join(c if c.isalnum() else "-" for c in value[-60:])
    return ""
