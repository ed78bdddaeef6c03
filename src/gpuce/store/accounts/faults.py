"""What no true record of a run can say, as SQL over a row of `usage`.

The accounts may hold anything: 0.1.1 stored receipts as their owners wrote them, and logs are imported as they are.
The bounds are far beyond real jobs. Each is a BETWEEN, since text in a column of numbers then fails it too.
"""

import time

# The start of 2000, before which APEL takes nothing.
EARLIEST = 946684800
# With a margin, since readings and times come from different clocks.
_SECONDS = "(ended_at - started_at + 600)"
MISDATED = "it is dated in the future or before 2000"
# Those that would show in a report.
_OF_DEVICES = {
    f"started_at >= {EARLIEST} AND ended_at BETWEEN {EARLIEST} AND 1e11": MISDATED,
    "started_at BETWEEN ended_at - 1000 * 86400 AND ended_at": "it lasted under 0 s or over 1,000 days",
    "devices BETWEEN 0 AND 200000": "no job holds that number of devices",
    f"measured_seconds BETWEEN 0 AND devices * {_SECONDS}": "its devices were measured for longer than it ran",
    "used_seconds BETWEEN 0 AND measured_seconds + 1": "its devices were used for longer than they were measured",
    f"ifnull(energy_joules, 0) BETWEEN 0 AND 10000 * (devices + 1) * {_SECONDS}": (
        "its devices cannot have used that energy"
    ),
}
_OF_HOSTS = {
    "ifnull(nodes, 0) BETWEEN 0 AND 1e6": "no job holds that number of nodes",
    "ifnull(cpus, 0) BETWEEN 0 AND 1e8": "no job holds that number of CPUs",
    # A job may use more cores than it asked for, but no more than its nodes can have.
    f"ifnull(cpu_seconds, 0) BETWEEN 0 AND (ifnull(cpus, 0) + 2048 * max(ifnull(nodes, 1), 1)) * {_SECONDS}": (
        "it cannot have used that CPU time"
    ),
    "ifnull(host_memory_bytes, 0) BETWEEN 0 AND 1e17": "it cannot have used that memory",
}
# Tables have an index of the rows that meet this, so that a report need not look for them.
UNREPORTABLE = f"NOT ({' AND '.join(_OF_DEVICES)})"


def latest_end() -> float:
    return time.time() + 86400


def fault_in() -> str:
    """An expression that is NULL for a sound row, and otherwise says what is wrong."""
    checks = {f"ended_at <= {latest_end()}": MISDATED} | _OF_DEVICES | _OF_HOSTS
    return "CASE {} END".format(
        " ".join(f"WHEN NOT ({sound}) THEN '{fault}'" for sound, fault in checks.items())
    )
