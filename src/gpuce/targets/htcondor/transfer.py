"""A job whose node does not see the state folder.

The shepherd, its order and the named variables go by HTCondor's file transfer. The streams flow back into
the batch's folder while the job runs, and the receipt arrives there when it ends.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from gpuce.model.attempt import Order
from gpuce.model.payloads import PAYLOAD, REPLY
from gpuce.shepherd import files
from gpuce.system import disk
from gpuce.targets.batch import Batch, Tracked
from gpuce.targets.direct import STREAMS, CopiedLogs, Stream

_PIECE_BYTES = 4 << 20
# On the node, the folder of the attempt's files. What it holds comes back into the batch's folder.
_RETURNED = ".gpuce"
COMMANDS = {
    "should_transfer_files": "YES",
    "when_to_transfer_output": "ON_EXIT",
    "transfer_input_files": "shepherd.pyz, orders, context.json",
    "transfer_output_files": f"{_RETURNED}/",
    "output": "out.$(task)",
    "stream_output": "true",
    "stream_error": "true",
}
WITH_PAYLOAD = {"transfer_input_files": f"{COMMANDS['transfer_input_files']}, {PAYLOAD}"}
WITHOUT_STREAMING = "-append", "stream_output = false", "-append", "stream_error = false"
# Here no file in the state folder prevents a second start, and a crash may lose the count of starts.
# The count of shadows is stored before the job is sent to its slot, by when the job counts as running.
ONLY_ONCE = "(isUndefined(NumShadowStarts) || JobStatus == 2)"
# HTCondor holds a job that lacks one of its output files, which would hide why it does.
FIRST_LINE = f"mkdir {_RETURNED}"


def pack(batch: Batch, environ: dict[str, str]) -> None:
    """Turns the orders' paths into those on the node. `environ` stands in for the submitter's."""
    submitted = disk.read_json(batch.orders[0]["context"]) or {}
    kept = {key: submitted[key] for key in ("named", "referring", "umask", "script") if key in submitted}
    disk.write_json(f"{batch.folder}/context.json", {**kept, "environ": environ})
    if payload := batch.orders[0].get("payload"):
        os.symlink(payload, f"{batch.folder}/{PAYLOAD}")
    for task, order in enumerate(batch.orders, 1):
        if payload:
            order["payload"] = PAYLOAD
        order.update({"files": f"{_RETURNED}/{task}", "context": "context.json", "cwd": ""})
        order.update({"stdout": None, "stderr": None, "shared_logs": []})
        if allocation := order.get("allocation"):
            allocation["inbox"] = None


def is_packed(folder: str) -> bool:
    return os.path.exists(f"{folder}/context.json")


def unpack(attempt: Tracked) -> None:
    """Brings what has arrived to where the order says. The receipt comes last, after all of the logs."""
    order, status = attempt.order, attempt.status
    if status.state in ("waiting", "held") or files.read_receipt(order["files"], order["token"]):
        return
    returned = f"{attempt.folder}/{attempt.task}"
    receipt = files.read_receipt(returned, order["token"])
    errors = f"{attempt.folder}/log.{attempt.task}"
    for stream, source in zip(STREAMS, (f"{attempt.folder}/out.{attempt.task}", errors), strict=True):
        try:
            _copy_new(source, order, stream)
        except OSError as error:
            # One job's log must not keep the others from being followed.
            if receipt is not None:
                warning = f"cannot write {order[stream]}: {error.strerror}; the log is kept in {source}"
                receipt.setdefault("warnings", []).append(warning)
    if receipt is None and (progress := files.read_progress(returned, order["token"])):
        files.take(order["files"], files.Taker(progress.get("node"), None, order["token"]))
        files.write_progress(order["files"], order["token"], progress)
    elif receipt is None and status.exit_code is not None:
        with open(errors, errors="replace") as log:
            said = "; ".join(log.read(1 << 16).strip().splitlines()[-3:])
        message = f"its shepherd did not start on the node: {said or f'exit code {status.exit_code}'}"
        receipt = {"cause": "not_started", "message": message, "ended_at": time.time()}
    if receipt is not None:
        for suffix in files.RESULT, REPLY:
            with suppress(OSError):  # A result is there only if it could not be used.
                os.rename(returned + suffix, order["files"] + suffix)
        files.write_receipt(order["files"], order["token"], receipt)


def _copy_new(source: str, order: Order, stream: Stream) -> None:
    if order[stream] is None or not os.path.exists(source):
        return
    # Release 0.1.1 noted beside the source how much it had copied, and what it copied must stay.
    earlier = disk.read_json(source + files.COPIED)
    logs = CopiedLogs(order if earlier is None else {**order, "append": True})
    with open(source, "rb") as file:
        file.seek(logs.position(stream, earlier or 0))
        while (text := file.read(_PIECE_BYTES)) or not logs.begun:
            logs.add(stream, text, file.tell())
