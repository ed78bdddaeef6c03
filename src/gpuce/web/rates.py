"""A limit on requests a second."""

from __future__ import annotations

import time

_MAX_CLIENTS = 100_000


class Rates:
    """A bucket for each client, which holds `burst` requests and fills at `rate` a second."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._buckets: dict[object, tuple[float, float]] = {}

    def left(self, client: object) -> float:
        level, at = self._buckets.get(client, (self._burst, 0))
        return min(level + (time.monotonic() - at) * self._rate, self._burst)

    def spend(self, client: object) -> bool:
        level = self.left(client)
        self._buckets.pop(client, None)
        self._buckets[client] = max(level - 1, 0), time.monotonic()
        if len(self._buckets) > _MAX_CLIENTS:
            del self._buckets[next(iter(self._buckets))]
        return level >= 1
