"""The host's certificate and key, as the REST service will need them."""

from __future__ import annotations

import ssl
from datetime import datetime
from importlib.util import find_spec
from typing import NoReturn

from gpuce.model.errors import Refused


def certificate_expiry(certificate: str, key: str) -> datetime:
    """Refuses a pair that the service could not use."""
    if not all(map(find_spec, ["cryptography", "jwt", "prometheus_client", "starlette", "uvicorn"])):
        raise Refused("the REST service needs gpuce's extra `serve`; pip install 'gpuce[serve]'")
    from cryptography import x509

    def refuse_password() -> NoReturn:
        raise Refused(
            f"the key {key} has a password, which a service cannot type; remove it with `openssl pkey`"
        )

    data = _read(certificate, "certificate")
    _read(key, "key")
    try:
        expiry = x509.load_pem_x509_certificate(data).not_valid_after_utc
    except ValueError:
        raise Refused(f"{certificate} is not a certificate in PEM format") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        cause = f" ({error.reason.lower().replace('_', ' ')})" if error.reason else ""
        raise Refused(
            f"{key} does not hold a usable key for {certificate}{cause}; name it with --key"
        ) from None
    return expiry


def _read(path: str, what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 20)
    except OSError as error:
        raise Refused(f"cannot read the {what} {path}: {error.strerror}") from None
