"""`/metrics`. Every figure comes from a call with the caller's own token, so it shows nothing that they may not see."""

from collections import Counter as Tally
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from starlette.responses import Response

from gpuce.api import calls
from gpuce.api.types import DeviceView, UserView
from gpuce.model.errors import Forbidden, GpuceError
from gpuce.model.states import State
from gpuce.web.routing import Exchange, Operation, route

_LASTING = CollectorRegistry()
_REQUESTS = Counter("gpuce_http_requests", "Requests answered", ["operation", "status"], registry=_LASTING)
_CARD = ["index", "uuid", "model"]


def count_request(operation: Operation, status: int) -> None:
    _REQUESTS.labels(operation.name, status).inc()


@route("GET", "/metrics", {"text/plain": None})
async def metrics(exchange: Exchange, asked: object) -> Response:
    """Jobs, users, this machine's devices, and requests, for Prometheus."""
    now = CollectorRegistry()
    counts = (await exchange.call(calls.STATUS, {}))["jobs"]
    jobs = Gauge("gpuce_jobs", "Stored jobs", ["state"], registry=now)
    for state in State:
        jobs.labels(state).set(counts.get(state, 0))
    with suppress(Forbidden):  # A subject sees no other user.
        _add_users(now, await exchange.call(calls.USERS, {"disk": False}))
    with suppress(GpuceError):  # The site may keep remote users off this machine.
        devices = await exchange.call(calls.GPUS, {"target": "local", "environ": {}, "required": False})
        _add_devices(now, devices, await _owners(exchange, devices))
    return Response(generate_latest(now) + generate_latest(_LASTING), media_type="text/plain; version=0.0.4")


async def _owners(exchange: Exchange, devices: list[DeviceView]) -> dict[int, str]:
    ids = [str(job) for device in devices for job in device["jobs"]]
    wanted: calls.ListParams = {
        **calls.job_filter(ids),
        "after": 0,
        "limit": calls.PAGE_SIZE,
        "strict": False,
    }
    return {job["id"]: job["user"] for job in (await exchange.call(calls.JOBS, wanted))["jobs"]}


def _add_users(registry: CollectorRegistry, users: list[UserView]) -> None:
    jobs = Gauge("gpuce_user_jobs", "A user's unfinished jobs", ["user", "state"], registry=registry)
    gpus = Gauge(
        "gpuce_user_gpus", "The GPUs that a user holds or waits for", ["user", "use"], registry=registry
    )
    share = Gauge(
        "gpuce_user_share_ratio", "A user's part of the recent GPU-hours", ["user"], registry=registry
    )
    for user in users:
        name = _label(user["user"])
        jobs.labels(name, "running").set(user["running"])
        jobs.labels(name, "waiting").set(user["waiting"])
        jobs.labels(name, "held").set(user["held"])
        gpus.labels(name, "held").set(user["gpus"])
        gpus.labels(name, "outside").set(user["gpus_outside"])
        gpus.labels(name, "wanted").set(user["gpus_wanted"])
        share.labels(name).set(user["share"])


def _add_devices(registry: CollectorRegistry, devices: list[DeviceView], owners: dict[int, str]) -> None:
    def gauge(name: str, meaning: str, *more: str) -> Gauge:
        return Gauge(f"gpuce_device_{name}", meaning, [*_CARD, *more], registry=registry)

    by_state = Gauge("gpuce_devices", "This machine's devices", ["state"], registry=registry)
    for name, count in Tally(device["state"] for device in devices).items():
        by_state.labels(name).set(count)
    state = gauge("state", "1 for the state that a device is in", "state")
    holder = gauge("jobs", "A user's jobs on a device", "user")
    utilization = gauge("utilization_ratio", "How busy a device is")
    used, memory = gauge("memory_used_bytes", "Its memory in use"), gauge("memory_bytes", "Its memory")
    for device in devices:
        card = [_label(part) for part in (device["index"], device["uuid"], device["model"])]
        state.labels(*card, device["state"]).set(1)
        for job in owners.keys() & device["jobs"]:
            holder.labels(*card, _label(owners[job])).inc()
        readings = device["utilization"], device["memory_used_bytes"], device["memory_bytes"]
        for figure, value in zip((utilization, used, memory), readings, strict=True):
            # A missing reading is not zero.
            if value is not None:
                figure.labels(*card).set(value)


def _label(value: object) -> str:
    """The library escapes quotes and line ends, but takes only what can be UTF-8."""
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()
