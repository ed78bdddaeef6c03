"""Checking a call's parameters where they arrive: at the daemon's socket, and at the REST service."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, cast, get_args

import msgspec
from msgspec import Meta, Struct

from gpuce.api.parameters import REQUIRED, Parameter, parameters_of
from gpuce.model.errors import Refused

T = TypeVar("T")


def checked_params(params: type[T], given: object) -> T:
    """The parameters, with the defaults for any that were left out. An unknown one is refused."""
    return cast(T, msgspec.structs.asdict(checked_struct(_struct_for(cast(type, params)), given)))


def checked_struct(struct: type[Struct], given: object, from_text: bool = False) -> Struct:
    """With `from_text`, numbers and booleans may be spelt out, as they are in a URL."""
    try:
        return msgspec.convert(given, struct, strict=not from_text)
    except (msgspec.ValidationError, UnicodeError) as error:
        # Values may hold surrogate escapes. msgspec fails on them only in a key or in place of a fixed word.
        raise Refused(str(error)) from None


def make_struct(
    name: str, parameters: Mapping[str, tuple[Any, Parameter]], rename: Mapping[str, str] | None = None
) -> type[Struct]:
    fields = [
        (key, _limited(kind, declared), _default(declared)) for key, (kind, declared) in parameters.items()
    ]
    return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True, rename=rename)


@cache
def _struct_for(params: type) -> type[Struct]:
    return make_struct(params.__name__, parameters_of(params))


def _default(declared: Parameter) -> object:
    if callable(declared.default):
        return msgspec.field(default_factory=declared.default)
    return msgspec.field() if declared.default is REQUIRED else declared.default


def _limited(kind: Any, declared: Parameter) -> Any:
    limits = Meta(pattern=declared.pattern) if declared.pattern else Meta(ge=declared.least, le=declared.most)
    choices = get_args(kind) if isinstance(kind, UnionType) else [kind]
    limited = reduce(or_, [one if one is NoneType else Annotated[one, limits] for one in choices])
    schema = dict(declared.schema()) if declared.schema else None
    return Annotated[limited, Meta(description=declared.description, extra_json_schema=schema)]
