"""The connection behind `--server ssh://`. It does the little that the laptop's daemon would do for a host's jobs."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from gpuce.api import agent, calls
from gpuce.api.calls import Call, Given, Params, Result
from gpuce.api.requests import JobRequest
from gpuce.api.types import Accepted, Preview
from gpuce.connections import delays
from gpuce.connections.backoff import Backoff
from gpuce.connections.ssh.connection import SshConnection
from gpuce.connections.ssh.failures import LoginRefused
from gpuce.connections.ssh.openssh import OpenSsh
from gpuce.connections.travel.live import SentProject, send_project
from gpuce.direct import results
from gpuce.direct.jobs import travelling_job
from gpuce.model.errors import Unreachable
from gpuce.targets.host.settings import HostSettings


class DirectConnection(SshConnection):
    """Once the host has answered, a call that is safe to repeat outlasts a break."""

    def __init__(self, host: HostSettings, environ: Mapping[str, str]) -> None:
        # A prompt from another thread would be drawn over `top`, or over the line that is being completed.
        attended = threading.current_thread() is threading.main_thread() and any(map(os.isatty, (0, 2)))
        super().__init__(OpenSsh(host.server, environ, not attended, host.timeout), host.for_agent)
        self._host = host
        self._has_answered = False
        self._sent: dict[str, SentProject] = {}

    def call(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        given = cast(Any, params)
        result: object
        if call.name == calls.SUBMIT.name:
            result = self._submit(given)
        elif call.name == calls.PREVIEW.name:
            result = self._preview(given)
        elif call.name == calls.BRING_BACK.name:
            result = results.bring_back(self, self.every_job(calls.job_filter(given["ids"])), given["folder"])
        elif call.name == calls.CONTROL.name and given["verb"] == "purge":
            result = results.purge(self, given, partial(self._patiently, calls.CONTROL))
        elif call.name in (calls.GPUS.name, calls.DOCTOR.name):
            result = self._patiently(call, cast(Any, {**given, "target": given["target"] or self._host.on}))
        else:
            result = self._patiently(call, params)
        return cast(Result, result)

    def send_inputs(self, request: JobRequest) -> None:
        if request["nonce"] not in self._sent:
            travelling_job(
                request, None, ".", None
            )  # What is wrong with it is found before any file is sent.
            self._sent[request["nonce"]] = send_project(self, request, self.setup, self._host.send)

    def close(self) -> None:
        self._has_answered = False
        super().close()

    def _submit(self, request: JobRequest) -> Accepted:
        self.send_inputs(request)
        sent = self._sent.pop(request["nonce"])
        job = travelling_job(request, sent.copy, sent.folder, self._host.on)
        doubt = (
            f"the job may or may not be queued on {self.ssh.name}. "
            f"Submit it again with --key {job['options']['key']}, which queues it only if it is not"
        )
        try:
            accepted = self.call(agent.SUBMIT_THERE, job)
        except Unreachable as error:
            raise Unreachable(f"{error}; {doubt}") from None
        except KeyboardInterrupt:
            delays.say(doubt)
            raise
        return {**accepted, "warnings": [*request["warnings"], *sent.warnings, *accepted["warnings"]]}

    def _preview(self, request: JobRequest) -> Preview:
        sent = send_project(self, request, self.setup, self._host.send, dry_run=True)
        preview = self.call(
            agent.PREVIEW_THERE, travelling_job(request, sent.copy, sent.folder, self._host.on)
        )
        return {**preview, "warnings": [*request["warnings"], *sent.warnings, *preview["warnings"]]}

    def _patiently(self, call: Call[Params, Result], params: Given[Params]) -> Result:
        backoff = Backoff(0.2, 5, 3 * self._host.timeout)
        while True:
            try:
                result = super().call(call, params)
            except LoginRefused:
                raise
            except Unreachable as error:
                if not (self._has_answered and call.is_repeatable(cast(Params, params)) and backoff.pause()):
                    raise
                delays.say_once(f"{error}; trying again")
            else:
                self._has_answered = True
                return result
