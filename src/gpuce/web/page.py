"""The web page: one document with no data in it, put together from the files in static/."""

import json
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse, Response

from gpuce.accounting.tables import TITLES
from gpuce.api.options import OPTIONS, OWNERS_ONLY
from gpuce.model.states import VERBS
from gpuce.web.routing import Exchange, route

# They become one script, in this order.
_SCRIPTS = (
    *("dom", "words", "api", "feeds", "session", "controls", "listing", "logs"),
    *("devices", "queue", "sweep", "job", "usage", "submit", "main"),
)


@route("GET", "/", {"text/html": None}, open_to_all=True, prefix="")
async def page(exchange: Exchange, asked: object) -> Response:
    html, policy = _assembled()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


@cache
def _assembled() -> tuple[str, str]:
    style, script = _read("style.css"), "\n".join([_tables(), *(_read(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        # With these, the browser itself refuses to turn any string into markup.
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return Template(_read("index.html")).substitute(style=style, script=script), policy


def _tables() -> str:
    """What the script shares with the commands, as constants."""
    tables = {
        "VERBS": {verb: sorted(states) for verb, states in VERBS.items()},
        "OPTIONS": {
            name: {"help": option.help, "change": option.change, "owners_only": name in OWNERS_ONLY}
            for name, option in OPTIONS.items()
            if option.change != "never"
        },
        "USAGE_TITLES": TITLES,
    }
    return "".join(f"const {name} = {json.dumps(table)};\n" for name, table in tables.items())


def _read(name: str) -> str:
    return (files("gpuce.web") / "static" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
