"""Container jobs in a lab that tests/lab/containers.sh has set up."""

import sys

import psutil

from gpuce.testing.driver import eventually
from tests.support.lab import ALICE

# Prints the cards that may be opened. With those, opening gets as far as finding no driver.
OPENABLE = """
for node in /dev/nvidia[0-9] /dev/kfd /dev/dri/*; do
    cat $node 2>&1 | grep -q 'No such device' && echo $node
done""".strip()
# Nothing may be pulled, and only root may use FUSE.
SETTINGS = """
[containers.run_options]
podman = ["--pull=never"]
docker = ["--pull=never"]
apptainer = ["--unsquash"]
"""
# The image has neither Python nor PoCL, so it borrows the machine's.
BORROWED = [
    *(
        f"--mount={path}:ro"
        for path in {"/usr", "/etc/OpenCL", "/etc/alternatives", sys.prefix, sys.base_prefix}
    ),
    f"--env=PATH={sys.prefix}/bin:/usr/bin",
    "--env=XDG_CACHE_HOME=/tmp",
]


class Box:
    """gpuce with the options for one runtime. `which` is its name, with " as root" if need be."""

    def __init__(self, lab, make_driver, which, environ):
        self.runtime, _, as_root = which.partition(" as ")
        self.uid = 0 if as_root else ALICE
        self.gpuce = make_driver(environ, lab.root if as_root else lab.user)
        image = lab.folder / "box.dir" if self.runtime == "apptainer" else "localhost/box"
        self.options = "--runtime", self.runtime, "--image", image
        self.configure()

    def configure(self, more=""):
        self.gpuce.configure(SETTINGS + more)

    def submit(self, *options, script):
        return self.gpuce.submit(*self.options, *options, "--", "sh", "-c", script)

    def start(self, *options, script="touch up; exec sleep 600"):
        """Returns once the script has made the file `up`."""
        job = self.submit(*options, script=script)
        eventually((self.gpuce.folder / "up").exists)
        (self.gpuce.folder / "up").unlink()
        return job

    def processes(self):
        """Those in its containers."""
        found = psutil.process_iter(["cwd", "name"])
        here = [process for process in found if process.info["cwd"] == str(self.gpuce.folder)]
        return [process for process in here if process.info["name"] in ("sh", "sleep")]

    def is_clear(self):
        listed = self.runtime != "apptainer" and self.gpuce.execute(self.runtime, "ps", "-aq").stdout
        return not listed and not self.processes()
