"""The web page: one document with no data in it, put together from the files in static/."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse, Response

from gpuce.web.routing import Exchange, route

# They become one script, in this order.
_SCRIPTS = "dom.js", "words.js", "api.js", "overview.js", "job.js", "usage.js", "submit.js", "main.js"


@route("GET", "/", {"text/html": None}, open_to_all=True, prefix="")
async def page(exchange: Exchange, asked: object) -> Response:
    html, policy = _assembled()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


@cache
def _assembled() -> tuple[str, str]:
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        # With these, the browser itself refuses to turn any string into markup.
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return Template(_read("index.html")).substitute(style=style, script=script), policy


def _read(name: str) -> str:
    return (files("gpuce.web") / "static" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
