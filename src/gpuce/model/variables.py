"""A variable from an `--env-file`, whose value may refer to others."""

from collections.abc import Container
from typing import Optional, TypedDict


class FileVariable(TypedDict):
    name: str
    # Text and references in turn, starting with text. A reference is as it was written: `$A`, `${A}` or `~`.
    # There are none for a bare name, which copies the submitter's value.
    pieces: list[str]
    # Its file and line. Messages say no more than that, since the line may hold a secret.
    where: str


def referred_to(reference: str) -> str:
    return "HOME" if reference == "~" else reference.strip("${}")


def unset_warning(variable: FileVariable, known: Container[str]) -> Optional[str]:
    if all(referred_to(reference) in known for reference in variable["pieces"][1::2]):
        return None
    return (
        f"{variable['where']}: it refers to a variable that the job does not have, so that stays as text; "
        "if it is meant as text, use single quotes"
    )
