"""The rows that the agent answers itself."""

from __future__ import annotations

import threading

from gpuce.agent import foreground, pieces, written
from gpuce.agent.copies import Copies
from gpuce.agent.dispatch import Agent
from gpuce.agent.streams import AgentStreams
from gpuce.agent.submitting import FarSubmitter
from gpuce.api import calls
from gpuce.api import copies as rows
from gpuce.api.agent import PREVIEW_THERE, SUBMIT_THERE, TravellingJob
from gpuce.api.entering import OPEN_DOOR
from gpuce.api.types import Accepted
from gpuce.connections.entering import open_door
from gpuce.model.errors import Refused

_SECONDS_TO_CLEAR_UP = 0.5


def bind_all(agent: Agent) -> None:
    submitter, streams = FarSubmitter(agent), AgentStreams(agent)

    def copies() -> Copies:
        """Only once a call needs them, since the login's variables take time."""
        return Copies(agent.setup, agent.environ)

    def submit(job: TravellingJob) -> Accepted:
        accepted = submitter.submit(job, copies())
        # The agent may end right after its reply, so this gets a moment. What is left is done next time.
        (clearing := threading.Thread(target=copies().clear_up, daemon=True)).start()
        clearing.join(_SECONDS_TO_CLEAR_UP)
        return accepted

    def variables() -> dict[str, str]:
        """A setup line may bring a scheduler's commands. One that fails must not hide the cards."""
        try:
            return submitter.variables()
        except Refused:
            return agent.environ

    def to_door(asked: calls.DoorParams) -> str | None:
        with agent.daemon() as connection:
            opened = open_door(connection, asked)
        return None if opened is None else streams.add(opened.detach())

    pieces.bind(agent)
    foreground.bind(agent, streams)
    agent.bind(OPEN_DOOR, to_door)
    agent.bind(calls.GPUS, lambda asked: agent.call(calls.GPUS, {**asked, "environ": variables()}))
    agent.bind(calls.DOCTOR, lambda asked: agent.call(calls.DOCTOR, {**asked, "environ": variables()}))
    agent.bind(SUBMIT_THERE, submit)
    agent.bind(PREVIEW_THERE, lambda job: submitter.preview(job, copies()))
    agent.bind(rows.STORE_CONTENTS, lambda parcel: copies().store(parcel))
    agent.bind(rows.MAKE_COPY, lambda order: copies().make(order))
    agent.bind(rows.LIST_WRITTEN, lambda asked: written.page_of(copies().find(asked["copy"]), asked["after"]))
    agent.bind(rows.READ_WRITTEN, lambda asked: written.read(copies().find(asked["copy"]), asked["pieces"]))
    agent.bind(rows.DISCARD_COPY, lambda asked: copies().discard(asked["copy"]))
