"""The rows that the agent answers itself."""

from __future__ import annotations

from gpuce.agent import pieces
from gpuce.agent.dispatch import Agent


def bind_all(agent: Agent) -> None:
    pieces.bind(agent)
