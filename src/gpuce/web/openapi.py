"""The OpenAPI document, made from the routes' own descriptions and the table of options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, TypedDict, get_args, get_origin, is_typeddict

import msgspec

from gpuce import __version__
from gpuce.api.calls import ControlJobParams, ControlParams
from gpuce.api.options import ALIASES, OPTIONS, OWNERS_ONLY, JobOptions, Option
from gpuce.api.parameters import Parameter, parameters_of
from gpuce.api.requests import RemoteJob
from gpuce.connections.validation import make_struct
from gpuce.web.routing import JSON, OPERATIONS, PREFIX, Operation

Schema = dict[str, Any]
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class ErrorReply(TypedDict):
    error: str


@cache
def document() -> Schema:
    components: Schema = {}
    paths: dict[str, Schema] = {}
    for operation in OPERATIONS:
        if operation.path.startswith(PREFIX):
            paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation, components)
    for body in ControlParams, ControlJobParams:
        components[body.__name__]["properties"]["options"]["properties"] = _changes()
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpuce", "version": __version__},
        "paths": paths,
        "security": [{"bearer": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, components: Schema) -> Schema:
    def schema(kind: Any) -> Schema:
        # msgspec describes no union of TypedDicts.
        if len(choices := get_args(kind)) > 1 and all(map(is_typeddict, choices)):
            return {"anyOf": [schema(choice) for choice in choices]}
        kind = _remote_job() if kind is RemoteJob else kind
        (found,), more = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        components.update(more)
        return found

    def content(kinds: dict[str, Any]) -> Schema:
        return {
            media: {"schema": {"type": "string"} if kind is None else schema(kind)}
            for media, kind in kinds.items()
        }

    def parameter(field: msgspec.structs.FieldInfo) -> Schema:
        found = schema(field.type)
        if field.default not in (msgspec.NODEFAULT, None):
            found = {**found, "default": field.default}
        place = "path" if f"{{{field.encode_name}}}" in operation.path else "query"
        return {"name": field.encode_name, "in": place, "schema": found, "required": field.required}

    return {
        "operationId": operation.name,
        "description": operation.description,
        "parameters": list(map(parameter, msgspec.structs.fields(operation.parameters))),
        **(
            {"requestBody": {"required": operation.needs_body, "content": content(operation.takes)}}
            if operation.takes
            else {}
        ),
        "responses": {
            str(operation.status): {"description": "Done", "content": content(operation.gives)},
            "default": {"description": "Why not", "content": content({JSON: ErrorReply})},
        },
        **({"security": []} if operation.open_to_all else {}),
    }


def _remote_job() -> type:
    """With its defaults, and with each option that a remote job may have."""
    options = dict[str, Any], Parameter(dict, schema=lambda: {"properties": _options()})
    struct = make_struct(RemoteJob.__name__, {**parameters_of(RemoteJob), "options": options})
    struct.__doc__ = RemoteJob.__doc__
    return struct


def _options() -> Schema:
    return {name: schema for name, _, schema in _remote_options()}


def _changes() -> Schema:
    """The options that `update` and `retry` take."""
    properties = {}
    for name, option, schema in _remote_options():
        if option.change != "never":
            description = schema.pop("description")
            description += "; not while it runs" * (option.change == "before_start")
            description += "; only its owner, with compute.create" * (option.name in OWNERS_ONLY)
            choices = schema.get("anyOf", [schema]) + [{"type": "null"}] * (name != "env")
            properties[name] = {"anyOf": choices, "description": description}
    return properties


def _remote_options() -> Iterator[tuple[str, Option, Schema]]:
    for name, kind in JobOptions.__annotations__.items():
        option = OPTIONS[ALIASES.get(name, name)]
        if option.remote != "never":
            condition = "; only if the site allows it" * (option.remote == "if_allowed")
            yield name, option, {**_json_schema(kind), "description": option.help + condition}


def _json_schema(kind: Any) -> Schema:
    """It is empty for what only Python has, such as a path or a `Job`."""
    if isinstance(kind, UnionType):
        choices = [schema for choice in get_args(kind) if (schema := _json_schema(choice))]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}
    if get_origin(kind) is Sequence:
        return {"type": "array", "items": _json_schema(get_args(kind)[0])}
    if get_origin(kind) is Mapping:
        return {"type": "object", "additionalProperties": _json_schema(get_args(kind)[1])}
    return {"type": _JSON_TYPES[kind]} if kind in _JSON_TYPES else {}
