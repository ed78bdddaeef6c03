"""A mypy plug-in: a key that a TypedDict does not have is an error in `get` and in `in` too.

So is `in` with a key that a dict of literal keys cannot have.

mypy allows both, since a value may have more keys than its type. Here that is nearly always a misspelling.
"""

from collections.abc import Callable

from mypy.errorcodes import TYPEDDICT_ITEM
from mypy.nodes import CallExpr, ComparisonExpr, Expression, MemberExpr
from mypy.plugin import MethodContext, Plugin
from mypy.plugins.common import try_getting_str_literals
from mypy.plugins.default import typed_dict_get_callback
from mypy.types import Instance, LiteralType, Type, TypedDictType, flatten_nested_unions, get_proper_types


class KnownKeys(Plugin):
    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        if fullname in ("typing.Mapping.__contains__", "builtins.dict.__contains__"):
            return _contains
        return _get if fullname == "typing.Mapping.get" else None


def _get(call: MethodContext) -> Type:
    if isinstance(call.context, CallExpr) and isinstance(call.context.callee, MemberExpr):
        _check(call, call.context.callee.expr)
    return typed_dict_get_callback(call)


def _contains(call: MethodContext) -> Type:
    if isinstance(call.context, ComparisonExpr):
        # mypy hides errors while it tries `__contains__`, since it can fall back on iterating.
        errors = call.api.msg.errors
        hiding, errors._watchers = errors._watchers, []
        _check(call, call.context.operands[-1])
        _check_literal_keys(call)
        errors._watchers = hiding
    return call.default_return_type


def _check(call: MethodContext, mapping: Expression) -> None:
    """Of a union, one member is enough to have the key."""
    if not isinstance(call.type, TypedDictType) or not call.args or not call.args[0]:
        return
    for key in try_getting_str_literals(call.args[0][0], call.arg_types[0][0]) or ():
        if key in call.type.items:
            continue
        members = get_proper_types(flatten_nested_unions([call.api.get_expression_type(mapping)]))
        if not any(isinstance(member, TypedDictType) and key in member.items for member in members):
            call.api.fail(f'This TypedDict has no key "{key}"', call.context, code=TYPEDDICT_ITEM)


def _check_literal_keys(call: MethodContext) -> None:
    if not isinstance(call.type, Instance) or not call.type.args or not call.args or not call.args[0]:
        return
    allowed = get_proper_types(flatten_nested_unions(call.type.args[:1]))
    if all(isinstance(one, LiteralType) for one in allowed):
        for key in try_getting_str_literals(call.args[0][0], call.arg_types[0][0]) or ():
            if not any(isinstance(one, LiteralType) and one.value == key for one in allowed):
                call.api.fail(f'This dict has no key "{key}"', call.context, code=TYPEDDICT_ITEM)


def plugin(version: str) -> type[Plugin]:
    return KnownKeys
