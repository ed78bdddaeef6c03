"""Usage reports, corrections, the batch systems' own logs and APEL. None of it runs in the daemon's process."""
