"""What the two ends of a bearer token agree on."""

import hashlib

PREFIX = "gpuce_"
# The scopes of the WLCG's token profile.
SCOPES = ("compute.read", "compute.create", "compute.modify", "compute.cancel")


def digest(token: str) -> str:
    """A token is 256 random bits, so a plain hash cannot be searched."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
