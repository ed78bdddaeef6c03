"""The OpenAPI document, made from the routes' own descriptions."""

from __future__ import annotations

from functools import cache
from typing import Any, get_args

import msgspec

from gpuce import __version__
from gpuce.web.routing import OPERATIONS, PREFIX, Operation
from gpuce.web.shapes import Problem


@cache
def document() -> dict[str, Any]:
    components: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        if operation.path.startswith(PREFIX):
            paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation, components)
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


def _describe(operation: Operation, components: dict[str, Any]) -> dict[str, Any]:
    def schema(kind: Any) -> dict[str, Any]:
        # msgspec describes a union of structs only if they are tagged.
        if len(choices := get_args(kind)) > 1 and all(hasattr(one, "__struct_fields__") for one in choices):
            return {"anyOf": [schema(choice) for choice in choices]}
        (found,), more = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        components.update(more)
        return found

    def content(kinds: dict[str, Any]) -> dict[str, Any]:
        return {
            media: {"schema": {"type": "string"} if kind is None else schema(kind)}
            for media, kind in kinds.items()
        }

    parameters = [
        {"name": field.name, "schema": schema(field.type), "required": field.required}
        | {"in": "path" if f"{{{field.name}}}" in operation.path else "query"}
        for field in msgspec.structs.fields(operation.parameters)
    ]
    failure = {"description": "Why not", "content": content({"application/json": Problem})}
    return {
        "operationId": operation.handler.__name__,
        "description": operation.handler.__doc__,
        "parameters": parameters,
        **(
            {"requestBody": {"required": True, "content": content(operation.takes)}}
            if operation.takes
            else {}
        ),
        "responses": {
            str(operation.status): {"description": "Done", "content": content(operation.gives)},
            "default": failure,
        },
        **({"security": []} if operation.open_to_all else {}),
    }
