"""The operating system: files, processes and users."""
