"""The files of a JDL job: its streams, and its input and output sandboxes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from posixpath import basename, normpath
from urllib.parse import quote, unquote, urlsplit

from gpuce.api.requests import SandboxRequest
from gpuce.formats.attributes import Translation
from gpuce.model import parsers
from gpuce.model.errors import Refused
from gpuce.model.sandbox import inner_path, scheme_of

_WILDCARD = re.compile(r"[*?\[]")


def read_sandbox(job: Translation, find: Callable[[str], list[str]]) -> SandboxRequest:
    """The `inputs` and `outputs` of a `Sandbox`."""
    job.set("stdout", "StdOutput", job.get("StdOutput", _stream))
    job.set("stderr", "StdError", job.get("StdError", _stream))
    streams = {path for name, path in job.options.items() if name in ("stdout", "stderr")}
    check_distinct("StdOutput and StdError", list(streams))
    return {"inputs": _inputs(job, find), "outputs": _outputs(job), "keep_paths": False}


def _inputs(job: Translation, find: Callable[[str], list[str]]) -> list[tuple[str, str]]:
    base = job.get("InputSandboxBaseURI", _folder_uri)
    sources = []
    for entry in job.each("InputSandbox", _source):
        if scheme_of(entry) or entry.startswith(("/", "$", "~")) or base is None:
            place = entry
        else:
            place = as_path(base + quote(entry, safe="/*?", errors="surrogateescape"))
        if scheme_of(place) and scheme_of(entry) is None and re.search(r"[*?]", entry):
            raise Refused(f"InputSandbox: the wildcard in {entry!r} cannot be matched on a server")
        sources += [place] if scheme_of(place) else find(place)
    named = [(name_of(source), source) for source in dict.fromkeys(sources)]
    check_distinct("InputSandbox", [name for name, _ in named])
    return named


def _outputs(job: Translation) -> list[tuple[str, str | None]]:
    paths = job.each("OutputSandbox", inner_path)
    base = job.get("OutputSandboxBaseDestURI", _folder_uri)
    uris = job.each("OutputSandboxDestURI", _uri)
    # A file that is listed twice would be sent to only one of its URIs.
    listed = paths if uris else set(paths)
    check_distinct("OutputSandbox", [path for path in listed if not _WILDCARD.search(path)])
    if uris and base:
        raise Refused("OutputSandboxBaseDestURI and OutputSandboxDestURI exclude each other; give one")
    if uris and len(uris) != len(paths):
        raise Refused(
            f"OutputSandboxDestURI: it needs one URI for each of OutputSandbox's {len(paths)} files"
        )
    if uris and any(_WILDCARD.search(path) for path in paths):
        raise Refused("OutputSandbox: a wildcard needs OutputSandboxBaseDestURI, not a URI for each file")
    return [(path, _destination(uris[n] if uris else base)) for n, path in enumerate(paths)]


def _destination(uri: str | None) -> str | None:
    """CREAM took `gsiftp://localhost` to mean that it should keep the files."""
    return None if uri is None or uri.lower().rstrip("/") == "gsiftp://localhost" else as_path(uri)


def _stream(value: object) -> str:
    if re.search(r"[*?]", path := inner_path(value)):
        raise ValueError(f"{path!r} must name one file, with no wildcard")
    return path


def _source(value: object) -> str:
    entry = parsers.text(value).strip()
    return as_path(_uri(entry)) if scheme_of(entry) else entry


def _uri(value: object) -> str:
    uri = parsers.word(value)
    if not scheme_of(uri):
        raise ValueError(f"{uri!r} is not a URI, such as file:///data or https://host/path")
    if "?DN=" in uri:
        raise ValueError("gpuce cannot check a server's subject; leave ?DN= out, and its name is checked")
    host = urlsplit(uri).netloc
    if scheme_of(uri) == "file" and host not in ("", "localhost"):
        raise ValueError(f"{uri!r} names the host {host}; a local path has three slashes, as in file:///data")
    return uri


def _folder_uri(value: object) -> str:
    path, mark, query = _uri(value).partition("?")
    if query:
        raise ValueError(f"a folder's URI cannot end in {mark}...; give each file a URI of its own")
    return path.removesuffix("/") + "/"


def as_path(uri: str) -> str:
    """A `file` URI as a path, and any other as it is."""
    if scheme_of(uri) != "file":
        return uri
    return unquote(re.sub(r"(?i)^file:(//[^/]*)?", "", uri), errors="surrogateescape") or "/"


def name_of(source: str) -> str:
    if scheme_of(source):
        path = re.sub(r"^[^:]+:(//[^/?#]*)?|[?#].*", "", source)
        return unquote(basename(path), errors="surrogateescape")
    return basename(normpath(source))


def check_distinct(attribute: str, paths: list[str]) -> None:
    for name, count in Counter(map(basename, paths)).items():
        if count > 1:
            raise Refused(f"{attribute}: two files are named {name!r}, and would land in one folder")
