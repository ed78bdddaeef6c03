"""The keys of a Mesos target's table."""

from msgspec import Struct

from gpuce.settings.values import Duration


class MesosSettings(Struct, frozen=True, kw_only=True):
    # HOST:PORT, or several with commas between. Left out, it is the submitter's MESOS_MASTER.
    master: str | None = None
    role: str = "*"
    # Whom tasks run as, if not their submitter's name.
    user: str | None = None
    # For HTTP authentication. The secret is in a file, since settings are stored.
    principal: str | None = None
    secret_file: str | None = None
    # The agents' attributes for their GPUs' model, and for each one's memory in MiB.
    model_attribute: str = "gpu_model"
    memory_attribute: str = "gpu_memory"
    # How long the master keeps tasks running with no daemon.
    failover_timeout: Duration = Duration(30 * 86400)
    # Logs are copied this often.
    poll_interval: Duration = Duration(2)
    request_timeout: Duration = Duration(30)
    # How long an agent that cannot be reached is waited for.
    patience: Duration = Duration(600)
