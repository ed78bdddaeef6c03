"""A module for each command, named after it. Its `main` is marked with `parsing.command`."""
