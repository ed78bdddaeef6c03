"""Reaching another machine's gpuce through the user's own OpenSSH. Nothing here needs Linux."""
