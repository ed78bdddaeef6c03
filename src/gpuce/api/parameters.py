"""What a parameter of a call may declare beside its type, as `Annotated[int, Parameter(default=0)]`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

REQUIRED = object()


class Parameter(NamedTuple):
    """Code always gives every parameter. A default is for callers over REST, and for older clients."""

    # A callable makes the value, as `list` does.
    default: object = REQUIRED
    description: str | None = None
    least: float | None = None
    most: float | None = None
    pattern: str | None = None
    # For the OpenAPI document, where the handler checks the value itself to give a better message.
    schema: Callable[[], Mapping[str, object]] | None = None
    # False keeps it from REST, where it always has its default.
    rest: bool = True

    def default_value(self) -> object:
        return self.default() if callable(self.default) else self.default


def parameters_of(params: type) -> dict[str, tuple[Any, Parameter]]:
    """The type and the declaration of each key of a TypedDict."""
    return {
        name: (kind.__origin__, kind.__metadata__[0])
        if hasattr(kind, "__metadata__")
        else (kind, Parameter())
        for name, kind in params.__annotations__.items()
    }
