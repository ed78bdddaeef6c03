"""Talking to a daemon: over its Unix socket, or through a REST service."""
