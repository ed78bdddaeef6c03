"""Giving a program its `$GPUCE_PAYLOAD`, and a private file for its `$GPUCE_REPLY`."""

from __future__ import annotations

import json
import os
from contextlib import suppress

from gpuce.model.payloads import PYTHON, REPLY
from gpuce.shepherd.steps import Failure, Step
from gpuce.system.context import CHANGES

# After a longer run, the reply is on the disk before the receipt that tells of it.
_WORTH_A_SYNC_SECONDS = 10


class Payload(Step):
    _reply: str | None = None

    def begin(self) -> None:
        attempt = self.attempt
        payload, reply = os.path.abspath(attempt.order["payload"]), attempt.answers.own + REPLY
        if not os.path.isfile(payload):
            raise Failure("not_started", f"its payload, {payload}, has gone; submit it anew")
        try:
            # Made now, so that the program's umask has no say, and a container can mount it.
            os.close(os.open(reply, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        except OSError as error:
            raise Failure("not_started", f"cannot make {reply}: {error.strerror}") from None
        self._reply = reply
        attempt.folders += [payload, reply]
        paths = {"GPUCE_PAYLOAD": payload, "GPUCE_REPLY": reply}
        spec, context = attempt.order["spec"], attempt.context
        if "clean_env" in spec and "image" not in spec and PYTHON not in context.get("named", {}):
            # Even so, a function is to be called by its caller's Python.
            paths |= {PYTHON: python} if (python := context["environ"].get(PYTHON)) else {}
        # Jobs that this one submits are not to inherit them.
        changes = {**json.loads(attempt.variables[CHANGES] or "{}"), **dict.fromkeys(paths, (None, None))}
        attempt.variables.update({**paths, CHANGES: json.dumps(changes, separators=(",", ":"))})

    def deliver(self) -> None:
        if self._reply is None:
            return
        with suppress(OSError):
            descriptor = os.open(self._reply, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if not os.fstat(descriptor).st_size:
                    os.unlink(self._reply)
                elif (self.attempt.receipt.get("seconds") or 0) > _WORTH_A_SYNC_SECONDS:
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)
