"""The shepherd of an allocation, which runs a packed sweep's jobs one after another."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from math import inf

from gpuce.model.attempt import DeviceUse, Order, Receipt
from gpuce.model.units import format_duration
from gpuce.shepherd import files, timelimit
from gpuce.shepherd.attempt import Shepherd
from gpuce.shepherd.batch import BatchAttempt, leave_note
from gpuce.shepherd.packfolder import WaitingOrders
from gpuce.shepherd.steps import Failure

# How long it waits for orders that the daemon is about to give: the rest of a long sweep, or a retry.
_PATIENCE_SECONDS = 5.0
_LOOK_SECONDS = 0.1
# After one of these, it would only fail the rest of the sweep in the same way.
_FAULTS_OF_THE_NODE = "no_driver", "unassigned", "devices_busy", "shepherd_failure"


def may_be_schedulers_doing(receipt: Receipt) -> bool:
    """Only by its allocation's ending does a scheduler say why it killed a job. So that ends too, and is awaited."""
    killed = receipt.get("cause") is None and receipt.get("signal") in (signal.SIGTERM, signal.SIGKILL)
    return killed or receipt.get("cause") == "terminated"


class Packer:
    """It has taken the allocation's own `order`, for which it leaves progress and a receipt as for an attempt."""

    def __init__(self, shepherd: Shepherd, order: Order) -> None:
        self.shepherd, self._order = shepherd, order
        self._node = dict(os.environ)
        self._receipt: Receipt = {"node": shepherd.node, "started_at": time.time(), "devices": []}
        self._waiting = WaitingOrders(order["pack"]["folder"])
        self._taker = files.Taker(shepherd.node, os.getpid(), allocation=order["pack"]["serial"])
        self._last: Receipt | None = None
        # The daemon leaves word when an operator changes the allocation's limit.
        self._told_limit: int | None = None
        self.clock = AllocationClock(order, self._node)

    def run(self) -> None:
        self._save()
        try:
            while order := self._take_next():
                if not self._run(order):
                    break
        except (OSError, ValueError) as error:
            self._receipt |= {"cause": "not_started", "message": f"its allocation cannot take jobs: {error}"}
        except Failure as failure:
            self._receipt |= {"cause": failure.cause, "message": str(failure)}
        self._receipt |= {"ended_at": time.time(), "seconds": self.clock.used, "exit_code": 0}
        with suppress(OSError):  # The scheduler's figures will do.
            files.add_receipt(self._order["files"], self._order["token"], self._receipt)
            files.tidy(self._order["files"])
        leave_note(self._order, "ended")

    def holds(self, devices: list[DeviceUse]) -> None:
        """The accounts learn their model from this, even if the allocation is killed."""
        if devices != self._receipt["devices"]:
            self._receipt["devices"] = [DeviceUse(**device) for device in devices]
            self._save()

    def _save(self) -> None:
        with suppress(OSError):
            files.write_progress(self._order["files"], self._order["token"], self._receipt)

    def _take_next(self) -> Order | None:
        give_up, pause = time.monotonic() + _PATIENCE_SECONDS, 0.0
        while self._is_wanted_after(pause):
            if (order := self._waiting.first()) is None:
                if time.monotonic() > give_up or not (self._waiting.are_more_coming or self._may_be_retried):
                    return None
                pause = _LOOK_SECONDS
                continue
            if not self._has_time_for(order):
                return None
            is_ours, pause = files.take(order["files"], self._taker._replace(token=order["token"])), 0
            self._waiting.drop_first()
            if is_ours:
                return order
        return None

    def _is_wanted_after(self, pause: float) -> bool:
        self.shepherd.events.wait(pause)
        if self.shepherd.events.terminated:
            raise Failure("terminated", "stopped by SIGTERM from outside gpuce")
        return not files.is_asked_to_cancel(self._order["files"])

    @property
    def _may_be_retried(self) -> bool:
        last, spec = self._last, self._order["spec"]
        failed = last is not None and (last.get("exit_code") != 0 or last.get("cause") is not None)
        return failed and ("retries" in spec or "resume_on" in spec)

    def _has_time_for(self, order: Order) -> bool:
        seconds = order["spec"].get("time")
        before, self._told_limit = self._told_limit, files.read_limit(self._order["files"])
        if self._told_limit != before or not self.clock.has_room_for(seconds):
            self.clock.ask()
        if (fits := self.clock.has_room_for(seconds)) or self._last is not None:
            return fits
        left = format_duration(max(self.clock.end - time.time(), 0))
        raise Failure("not_started", f"its allocation began with only {left} left; give a longer --pack-time")

    def _run(self, order: Order) -> bool:
        """Whether it may take another."""
        attempt = PackedAttempt(self, order)
        attempt.released_at = -inf if self._last is None else time.monotonic()
        self._last = receipt = attempt.run()
        is_written = attempt.finish()
        left = dict(os.environ)
        for name in left.keys() - self._node.keys():
            del os.environ[name]
        os.environ.update(self._node.items() - left.items())
        is_sound = receipt.get("cause") not in _FAULTS_OF_THE_NODE
        return is_written and is_sound and not may_be_schedulers_doing(receipt)


class AllocationClock:
    """When the allocation ends, in seconds since 1970. An operator may change that."""

    def __init__(self, order: Order, node: dict[str, str]) -> None:
        allocation = order["allocation"]
        self._began = time.time()
        self.end = self._began + order["spec"]["time"]
        command = allocation.get("limit_command")
        self._asker = timelimit.Asker(command, node) if command else None
        if (told := timelimit.end_in(node.get(allocation.get("end_variable", ""), ""))) is None:
            self.ask()
        self._follow(told)

    @property
    def used(self) -> float:
        return max(time.time() - self._began, 0)

    def has_room_for(self, seconds: float | None) -> bool:
        """A job with no time limit starts only in the first half."""
        return time.time() + (self.used if seconds is None else seconds) <= self.end

    def ask(self) -> None:
        self._follow(self._asker.end() if self._asker else None)

    def has_asked(self) -> bool:
        """The same without waiting, as `Asker.has_asked`."""
        if self._asker is None:
            return True
        if (asked := self._asker.has_asked()) and (answer := self._asker.take_answer()):
            self._follow(None if answer.used is None else time.time() + answer.limit - answer.used)
        return asked

    def _follow(self, schedulers_end: float | None) -> None:
        if schedulers_end is not None:
            self.end = timelimit.followed(self.end, schedulers_end)


class PackedAttempt(BatchAttempt):
    def __init__(self, packer: Packer, order: Order) -> None:
        super().__init__(packer.shepherd, order)
        self._packer, self._began_at = packer, time.time()
        self._is_announced = False
        # Looking for a cancel takes a thread, which a job that is over in a moment is spared.
        self._look_at = time.monotonic() + _LOOK_SECONDS

    def run(self) -> Receipt:
        receipt = super().run()
        if receipt.get("cause") == "timeout" and "time" not in self.order["spec"]:
            receipt["message"] = (
                "its allocation reached its time limit; give it a --time, or a longer --pack-time"
            )
        return receipt

    def announce_start(self) -> None:
        """The daemon hears of it with its first progress, which a job that is over in a moment never needs."""
        self._packer.holds(self.receipt["devices"])

    def save_progress(self, wait: bool = False) -> None:
        super().save_progress(wait)
        if not self._is_announced:
            self._is_announced = self._looking.start(self._tell_daemon)

    def _tell_daemon(self) -> None:
        self._saving.wait()
        leave_note(self.order, "started")

    def _learn_limit(self, node: dict[str, str]) -> None:
        self.deadline = min(self.deadline, self._packer.clock.end)
        if "time" not in self.order["spec"]:
            self._end_with_allocation()
            self.supervisor.limit_stands = self._has_asked_for_end

    def _has_asked_for_end(self) -> bool:
        asked = self._packer.clock.has_asked()
        self._end_with_allocation()
        return asked

    def _end_with_allocation(self) -> None:
        self.supervisor.change_limit(self._packer.clock.end - self._began_at)

    def _follow(self, answer: timelimit.LimitReport) -> None:
        self.supervisor.change_limit(answer.limit)
