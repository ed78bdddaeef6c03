"""The sections of the settings that concern a node and its daemon."""

from msgspec import Struct

from gpuce.settings.values import Duration, Size


class IdleSettings(Struct, frozen=True):
    """Each has its default and its meaning in `devices.idle.Thresholds`."""

    max_memory: Size | None = None
    max_system_memory: Size | None = None
    max_display_memory: Size | None = None
    max_utilization: float | None = None
    max_display_utilization: float | None = None
    max_temperature: float | None = None
    utilization_lag: Duration | None = None
    ignore_processes: tuple[str, ...] | None = None


class DeviceSettings(Struct, frozen=True):
    # Name whole NVIDIA cards to a job by UUID rather than by index.
    by_uuid: bool = False
    # Give out cards although they report memory faults.
    ignore_ecc: bool = False
    # How long a vendor's library may take to answer before its card counts as hung.
    timeout: Duration = Duration(10)
    # How long a driver may take to start.
    start_timeout: Duration = Duration(120)
    # Indices or UUIDs of the cards to give out first, in that order.
    prefer: tuple[int | str, ...] = ()
    # Offer OpenCL's CPU devices, such as PoCL's, as if they were GPUs.
    opencl_cpus: bool = False
    # Sets a compute mode for a user who may not. It gets a device's UUID and the mode as further arguments.
    mode_helper: tuple[str, ...] = ()


class ContainerSettings(Struct, frozen=True):
    """Each runtime's command, with any global options, and options to add to its `run`."""

    podman: tuple[str, ...] = ("podman",)
    docker: tuple[str, ...] = ("docker",)
    apptainer: tuple[str, ...] = ("apptainer",)
    run_options: dict[str, tuple[str, ...]] = {}
    cdi_folders: tuple[str, ...] = ("/etc/cdi", "/var/run/cdi")


class TransferSettings(Struct, frozen=True):
    # Copies a sandbox's file for other schemes than file, http and https. It gets the source and destination.
    command: tuple[str, ...] = ()
    timeout: Duration = Duration(600)
    retries: int = 2


class MeterSettings(Struct, frozen=True):
    interval: Duration = Duration(1)
    # A job whose devices have all been idle this long gets a warning, and then is stopped.
    warn_idle: Duration | None = None
    stop_idle: Duration | None = None
    # Stop a job that uses more of a shared card than it declared.
    stop_over_share: bool = False


class DaemonSettings(Struct, frozen=True):
    idle_exit: Duration = Duration(600)
    # Jobs that ended longer ago than this are purged, with their logs.
    purge_after: Duration | None = None
