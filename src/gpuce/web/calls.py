"""The routes that follow from the table of calls."""

from __future__ import annotations

from typing import Any

from msgspec.structs import asdict

from gpuce.api import calls
from gpuce.api.calls import URL_NAMES, Call, JobFilter, RestRoute
from gpuce.api.parameters import REQUIRED, Parameter, parameters_of
from gpuce.connections.validation import checked_struct, make_struct
from gpuce.model.errors import Refused
from gpuce.web.routing import JSON, OPERATIONS, PREFIX, Exchange, Operation

_JOB_ID = int, Parameter(least=1, most=10**18 - 1)
_ALL = bool, Parameter(False, "All of your own jobs")
_MAX_IDS = 10_000


def _operation(call: Call[Any, Any], route: RestRoute) -> Operation:
    every = parameters_of(call.params)
    offered = {name: _JOB_ID if name == "job" else one for name, one in every.items() if one[1].rest}
    in_url = {
        name: one
        for name, one in offered.items()
        if route.method == "GET" or f"{{{URL_NAMES.get(name, name)}}}" in route.path
    }
    in_body = {name: one for name, one in offered.items() if name not in in_url}
    # An empty body must not be taken for every job.
    if chooses_jobs := JobFilter.__required_keys__ <= in_body.keys():
        in_body["all"] = _ALL
    body = make_struct(call.params.__name__, in_body) if in_body else None

    async def handler(exchange: Exchange, asked: Any) -> object:
        params: dict[str, Any] = {
            name: str(value) if name == "job" else value for name, value in asdict(asked).items()
        }
        params |= {
            name: declared.default_value() for name, (_, declared) in every.items() if not declared.rest
        }
        if body is not None:
            await exchange.call(calls.WHOAMI, {})  # A stranger's body is not read.
            params |= asdict(checked_struct(body, await exchange.json(if_empty={})))
        if chooses_jobs:
            _check_choice(params, everything=params.pop("all"))
        return await exchange.call(call, params)

    return Operation(
        name=route.operation,
        description=call.description,
        method=route.method,
        path=PREFIX + route.path,
        handler=handler,
        parameters=make_struct(route.operation, in_url, URL_NAMES),
        takes={JSON: body} if body else {},
        gives={JSON: call.result},
        needs_body=chooses_jobs or any(declared.default is REQUIRED for _, declared in in_body.values()),
    )


def _check_choice(params: dict[str, Any], everything: bool) -> None:
    if not everything and all(params[name] == unset for name, unset in calls.job_filter().items()):
        raise Refused("which jobs? Give ids, name, states, older_than, user or all")
    if len(params["ids"] or ()) > _MAX_IDS:
        raise Refused(f"ids may have {_MAX_IDS:,} ids or ranges at most")


OPERATIONS.extend(_operation(call, call.route) for call in calls.CALLS if call.route)
