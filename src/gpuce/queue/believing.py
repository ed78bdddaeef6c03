"""How much of a report is believed. Jobs' owners write their receipts, so none is taken as it comes."""

from __future__ import annotations

import time

from gpuce.model.attempt import Receipt
from gpuce.model.life import Ended, Event, Life, Started
from gpuce.model.receipts import checked, unaccounted, within_holdings


def believed(event: Event, life: Life, shared: bool) -> Event:
    """With `shared`, the owners are not trusted."""
    # Of an attempt that is known only from files, nothing shows that its owner did not make it up.
    may_count = not (shared and life.from_files)
    if isinstance(event, Started):
        return Started(_sound(event.progress, shared), event.ago) if may_count else Started({})
    if not isinstance(event, Ended):
        return event
    receipt = _sound(event.receipt, shared) or {"cause": "lost", "message": "its receipt is damaged"}
    if not (may_count or event.confirmed):
        receipt = unaccounted(receipt)
    receipt["ended_at"] = receipt.get("ended_at") or time.time()
    return Ended(receipt, again=event.again)


def _sound(receipt: Receipt, shared: bool) -> Receipt:
    """Empty if it is damaged."""
    sound = checked(receipt) or {}
    return within_holdings(sound) if sound and shared else sound
