"""The daemon's calls, made to a REST service."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import quote

from gpuce.connections.http import Session
from gpuce.model.errors import NotFound, Refused
from gpuce.model.sandbox import scheme_of
from gpuce.system.localtext import from_daemon

_PAGE = 2000
_GROUP = "user", "vo", "model", "target"
_PIECE = 1 << 20
# Where a period with no end ends: the year 3000.
_NEVER = 32503680000


class Server:
    """Stands in for `Daemon`. Each call is the method of its name, after an underscore."""

    pretend = False

    def __init__(self, address: str, environ: Mapping[str, str], token: str | None, timeout: float) -> None:
        self.environ = dict(environ)
        self._session = Session(address, self.environ, token, timeout)
        self._get = partial(self._session.json, "GET")
        self._uploaded: set[str] = set()
        self.server = self._session.url

    def call(self, method: str, **arguments: Any) -> Any:
        return getattr(self, f"_{method}")(**arguments)

    def close(self) -> None:
        self._session.close()

    def send_inputs(self, sent: dict[str, Any]) -> None:
        """`submit` does this itself, unless it has been done."""
        if (upload := _upload_id(sent)) not in self._uploaded:
            self._upload(upload, sent, empty=False)
            self._uploaded.add(upload)

    def copy_log(self, job: Mapping[str, Any], stream: str, offset: int, sink: BinaryIO) -> int:
        def copy() -> None:
            nonlocal offset
            # The last byte is asked for again. If it is gone, the job has begun the file anew.
            known = min(offset, 1)
            path = f"/jobs/{job['id']}/logs/{stream}"
            with closing(self._session.send("GET", path, {"offset": offset - known})) as response:
                for piece in response.iter_bytes():
                    sink.write(piece[known:])
                    offset, known = offset + len(piece) - known, 0
            if known:
                offset = 0
                copy()

        self._session.patiently(copy)
        return offset

    def copy_output(self, job: int, name: str, file: BinaryIO) -> None:
        def copy() -> None:
            file.seek(0)
            file.truncate()
            path = f"/jobs/{job}/output/{quote(name)}"
            with closing(self._session.send("GET", path, {})) as response:
                file.writelines(response.iter_bytes())

        self._session.patiently(copy)

    def _submit(self, sent: dict[str, Any]) -> dict[str, Any]:
        job = self._remote_job(sent, _upload_id(sent))
        self.send_inputs(sent)
        answer = self._session.json("POST", "/jobs", job)
        return {**answer, "first": answer["id"], "warnings": [*sent.get("warnings", ()), *answer["warnings"]]}

    def _preview(self, sent: dict[str, Any]) -> dict[str, Any]:
        job = self._remote_job(sent, "dry-run")
        self._upload("dry-run", sent, empty=True)
        answer = self._session.json("POST", "/jobs", job, dry_run=True)
        return {**answer, "warnings": [*sent.get("warnings", ()), *answer["warnings"]]}

    def _remote_job(self, sent: dict[str, Any], upload: str) -> dict[str, Any]:
        options = {"key": sent["nonce"], **sent["options"]}
        if sent["default_target"]:
            options.setdefault("target", sent["default_target"])
        if "cwd" in options:
            raise Refused("a remote job runs in a sandbox, so leave out --cwd; --input sends files there")
        environ = sent["context"]["environ"]
        options["env"] = [_with_value(one, environ) for one in options.get("env", ())]
        from_files = [
            {**one, "pieces": one["pieces"] or [_copied(one["name"], environ)]}
            for one in sent.get("file_variables", ())
        ]
        sandbox, local = sent.get("sandbox", {}), _local_inputs(sent)
        inputs = [(name, name if name in local else source) for name, source in sandbox.get("inputs", ())]
        return {
            "command": sent["command"],
            "options": options,
            "params": _as_table(sent.get("params") or {}),
            "commands": sent.get("lines"),
            **({"file_variables": from_files} if from_files else {}),
            "sandbox": {**sandbox, "inputs": inputs},
            "upload": upload if local else None,
            "vo": sent.get("identity", {}).get("vo"),
        }

    def _upload(self, upload: str, sent: dict[str, Any], empty: bool) -> None:
        """A dry run needs only the files' names, so it sends them `empty`."""

        def put(name: str, path: str) -> None:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                size = 0 if empty else status.st_size
                # No more than was announced, even if the file grows meanwhile.
                pieces = (file.read(min(_PIECE, size - at)) for at in range(0, size, _PIECE))
                route = f"/uploads/{upload}/{quote(name)}"
                executable = {"executable": bool(status.st_mode & stat.S_IXUSR)}
                self._session.send("PUT", route, executable, pieces, {"Content-Length": str(size)}).read()

        if inputs := _local_inputs(sent):
            self._whoami()  # A bad token is better found before a large file is on its way.
        for name, path in inputs.items():
            self._session.patiently(partial(put, name, path))

    def _whoami(self) -> Any:
        return self._get("/me")

    def _recent(self) -> Any:
        return self._get("/queue")

    def _jobs(
        self,
        after: int = 0,
        ids: Sequence[str] | None = None,
        name: str | None = None,
        states: Sequence[str] = (),
        strict: bool = True,
    ) -> Any:
        if ids is not None and not ids:
            return []
        page = partial(self._get, "/jobs", after=after, limit=_PAGE, name=name, state=states)
        try:
            return page(id=ids)["jobs"]
        except NotFound:
            if strict or ids is None:
                raise
        jobs: dict[int, Any] = {}
        for word in ids:
            with suppress(NotFound):
                jobs |= {job["id"]: job for job in page(id=word)["jobs"]}
        return [jobs[number] for number in sorted(jobs)[:_PAGE]]

    def _show(self, job: str) -> Any:
        return self._get(_path_of(job))

    def _why(self, job: str) -> Any:
        return self._get(f"{_path_of(job)}/why")

    def _outputs(self, job: str) -> Any:
        return self._get(f"{_path_of(job)}/output")

    def _select(self, unfinished: bool, ids: list[str] | None, name: str | None, states: list[str]) -> Any:
        return self._get("/ids", unfinished=unfinished, id=ids, name=name, state=states)

    def _wait(self, ids: list[str], timeout: float, strict: bool = True) -> Any:
        return self._get("/wait", id=ids, timeout=round(timeout, 3), strict=strict)

    def _control(self, verb: str, asked_at: float, **selection: Any) -> Any:
        # The others leave a job as it is the second time.
        once = verb in ("retry", "purge")
        return self._session.json("POST", f"/controls/{verb}", {**selection, "all": True}, once)

    def _gpus(self, target: str | None, environ: object) -> Any:
        return self._get("/devices", on=target)

    def _glue(self, site: str, target: str) -> Any:
        return self._get("/glue", site=site, on=target, format="json")

    def _usage(self, period: Sequence[float], unit: str | None, zone: str | None) -> Any:
        """The finest rows, turned back into the sums that they were made from."""
        since, until = (
            datetime.fromtimestamp(at, UTC).isoformat() if 0 < at < _NEVER else None for at in period
        )
        by = [*_GROUP, unit] if unit else _GROUP
        report = self._get("/usage", by=by, since=since, until=until, timezone=zone)
        parts = []
        for row in report["rows"]:
            held, used, wasted = (3600 * (row[f"{one}gpu_hours"] or 0) for one in ("", "used_", "wasted_"))
            joules = row["energy_kwh"] and row["energy_kwh"] * 3.6e6
            names = [*(row[name] for name in _GROUP), row.get(unit, "")]
            parts.append((names, (row["jobs"], held, used + wasted, used, joules)))
        return parts, report["warnings"]


def _path_of(job: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", job.strip()):
        raise Refused(f"{job[:60]!r} is not one job's id")
    return f"/jobs/{int(job)}"


def _upload_id(sent: dict[str, Any]) -> str:
    """A repeat must be the same job in every respect, and so must name the same upload."""
    key = str(sent["options"].get("key", sent["nonce"])).strip()
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:32]


def _local_inputs(sent: dict[str, Any]) -> dict[str, str]:
    """The path for each name. All are checked before any is sent."""
    inputs = sent.get("sandbox", {}).get("inputs", ())
    paths = {
        name: from_daemon(os.path.join(sent["cwd"], source))
        for name, source in inputs
        if not scheme_of(source)
    }
    for path in paths.values():
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise Refused(f"the input {path} is not a plain file; leave it out, or pack it with tar")
            os.close(os.open(path, os.O_RDONLY))
        except OSError as error:
            raise Refused(f"cannot read the input file {path}: {error.strerror}") from None
    return paths


def _with_value(variable: object, environ: Mapping[str, str]) -> object:
    if not isinstance(variable, str) or "=" in variable:
        return variable
    return f"{variable}={_copied(variable, environ)}"


def _copied(name: str, environ: Mapping[str, str]) -> str:
    if name not in environ:
        raise Refused(f"env: {name} is not set here, so it cannot be copied; write {name}=VALUE")
    return environ[name]


def _as_table(params: dict[str, Any] | list[str]) -> dict[str, Any]:
    if isinstance(params, dict):
        return params
    table = {name: values for name, equals, values in (one.partition("=") for one in params) if equals}
    if len(table) < len(params):
        raise Refused("param: give each name once, as NAME=VALUES, such as lr=0.1,0.01 or seed=1..5")
    return table
