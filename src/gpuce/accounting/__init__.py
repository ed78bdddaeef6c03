"""Usage reports, the batch systems' own logs, APEL and GLUE. All of it runs in the command's process."""
