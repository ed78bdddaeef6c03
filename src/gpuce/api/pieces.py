"""The calls with which an agent hands out a job's files, a piece at a time, since no descriptor can cross SSH."""

from typing import TypedDict

from gpuce.api.calls import Call, LogParams, OutputParams

PIECE_BYTES = 4 << 20


class LogPieceParams(LogParams):
    # As `Connection.copy_log` takes them.
    offset: int
    end: int | None


class OutputPieceParams(OutputParams):
    offset: int


class FilePiece(TypedDict):
    """One of fewer than `PIECE_BYTES` is the last for now."""

    data: bytes
    # The offset that follows it.
    end: int


READ_LOG = Call[LogPieceParams, FilePiece]("read_log", "A piece of a job's log.")
READ_OUTPUT = Call[OutputPieceParams, FilePiece]("read_output", "A piece of one of a job's output files.")
