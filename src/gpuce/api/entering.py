"""Getting into a running job, through a host's agent."""

from gpuce.api.calls import Call, DoorParams

OPEN_DOOR = Call[DoorParams, str | None](
    "open_door", "A stream to the door of a job, or None if that is not open at present.", repeatable=False
)
