"""`gpuce serve`."""

from __future__ import annotations

from gpuce.cli.output import note
from gpuce.cli.parsing import Parser, command
from gpuce.model.errors import GpuceError


@command("site", "serve the REST API and the web page")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce serve", "gpuce serve --host :: --certificate host.pem --key host.key")
    parser.add_argument(
        "--host", default="127.0.0.1", help="default 127.0.0.1; :: is every address, IPv6 and IPv4"
    )
    parser.add_argument("--port", type=int, default=8443, help="default 8443; 0 takes a free one")
    parser.add_argument("--certificate", metavar="FILE", help="for TLS, which any address but loopback needs")
    parser.add_argument("--key", metavar="FILE", help="the certificate's key, if it is in another file")
    parser.add_argument(
        "--behind-proxy", metavar="ADDRESS", help="a proxy at this address does the TLS instead"
    )
    parser.add_argument(
        "--user", help="for root: become this user, but go on reading the certificate and key"
    )
    parsed = parser.parse(arguments)
    try:
        from gpuce.web.certificates import BadCertificate
        from gpuce.web.listening import listen
    except ImportError as error:
        raise GpuceError(
            f"the service needs gpuce's extra `serve` ({error}); pip install '.[serve]'"
        ) from None
    try:
        listen(parsed.host, parsed.port, parsed.certificate, parsed.key, parsed.behind_proxy, parsed.user)
    except BadCertificate as error:
        note(str(error))
        return error.status
    return 0
