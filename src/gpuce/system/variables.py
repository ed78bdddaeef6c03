"""Which of the daemon's variables reach other users' processes. The rest may be secrets.

A job can read the environment of every process of its account, such as its shepherd.
"""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from gpuce.model.errors import Refused

# In the daemon's environment: further names or patterns, separated by spaces.
PASS = "GPUCE_PASS"
_FOR_ALL = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_*", "TZ", "TMPDIR", "XDG_RUNTIME_DIR"),
    *("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE"),
    *("GPUCE_SYSTEM", "GPUCE_SYSFS", "GPUCE_CLAIM_SCOPE", "GPUCE_PRETEND"),
    # Where drivers and container runtimes are.
    *("NVML_*", "CUDA_MPS_*", "OCL_ICD_*", "OPENCL_VENDOR_PATH", "ZE_FLAT_DEVICE_HIERARCHY"),
    *("DOCKER_HOST", "CONTAINERS_*CONF", "APPTAINER_*DIR"),
    # For transfers and images.
    *("X509_CERT_DIR", "SSL_CERT_FILE", "SSL_CERT_DIR", "no_proxy", "NO_PROXY"),
)
_PROXIES = "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"
FOR_SCHEDULERS = (
    *("SLURM_*", "SBATCH_*", "PBS_*", "SGE_*", "LSF_*", "LSB_*"),
    *("CONDOR_*", "_CONDOR_*", "_condor_*", "KUBECONFIG"),
)


def passed_on(environ: Mapping[str, str], also: tuple[str, ...] = ()) -> dict[str, str]:
    patterns = *_FOR_ALL, *also, *environ.get(PASS, "").split()
    return {
        name: value
        for name, value in environ.items()
        # A proxy's address may hold a password.
        if (name in _PROXIES and "@" not in value) or any(fnmatchcase(name, one) for one in patterns)
    }


def with_value(variable: object, environ: Mapping[str, str]) -> object:
    """A word of `--env` as `NAME=VALUE`, for a daemon that is not sent the environment."""
    if not isinstance(variable, str) or "=" in variable:
        return variable
    return f"{variable}={copied(variable, environ)}"


def copied(name: str, environ: Mapping[str, str]) -> str:
    if name not in environ:
        raise Refused(f"env: {name} is not set here, so it cannot be copied; write {name}=VALUE")
    return environ[name]
