"""Reading a job's logs and outputs for the laptop. The daemon opens them, so it decides who may."""

from __future__ import annotations

import os

from gpuce.agent.dispatch import Agent
from gpuce.api import calls
from gpuce.api.pieces import PIECE_BYTES, READ_LOG, READ_OUTPUT, FilePiece, LogPieceParams, OutputPieceParams


def bind(agent: Agent) -> None:
    def read_log(params: LogPieceParams) -> FilePiece:
        offset, end = params["offset"], params["end"]
        log = agent.call(calls.OPEN_LOG, {"job": params["job"], "stream": params["stream"]})
        if log is None:
            return {"data": b"", "end": max(offset, 0)}
        with log:
            size = os.fstat(log.fileno()).st_size
            if offset < 0:
                offset = max(size + offset, 0)
            elif offset > size and end is None:
                offset = 0  # It has been begun anew.
            log.seek(offset)
            data = log.read(PIECE_BYTES if end is None else max(min(end - offset, PIECE_BYTES), 0))
        return {"data": data, "end": offset + len(data)}

    def read_output(params: OutputPieceParams) -> FilePiece:
        with agent.call(calls.OPEN_OUTPUT, {"job": params["job"], "name": params["name"]}) as output:
            output.seek(params["offset"])
            return {"data": output.read(PIECE_BYTES), "end": output.tell()}

    agent.bind(READ_LOG, read_log)
    agent.bind(READ_OUTPUT, read_output)
