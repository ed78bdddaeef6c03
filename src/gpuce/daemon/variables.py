"""A job's variables at submission: those that it may not set, and whether Linux can pass them all on."""

from __future__ import annotations

import os
import re
import resource

from gpuce.daemon.request import Request
from gpuce.devices.vendor import mask_variables
from gpuce.formats import shell
from gpuce.model.context import Context
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.model.units import format_size
from gpuce.model.variables import referred_to, unset_warning
from gpuce.shepherd.environment import OWN_NAMES, inherited_variables

# Linux gives a program's arguments and variables a quarter of its stack, within these bounds.
_LEAST_ROOM, _MOST_ROOM = 128 << 10, 6 << 20
# The NUL that ends each, and the pointer to it.
_OVERHEAD = 9
# A value that names cards. Hiding them all, or computing the value from the job's own, does no harm.
_CARDS = re.compile(r"""["']?[\w{][^$`]*""")


def check_masks(request: Request) -> list[str]:
    """Refuses a line that starts by choosing its own cards, and warns of any other command that does."""
    if request.spec.image or request.spec.isolate:
        return []  # The numbers are then among the job's own cards.
    masks = mask_variables()
    mentions = re.compile("|".join(masks)).search

    def chosen(words: list[str]) -> str | None:
        pairs = (word.split("=", 1) for word in shell.assignments(words))
        return next((name for name, value in pairs if name in masks and _CARDS.fullmatch(value)), None)

    later = chosen(list(request.spec.command))
    # With `filter`, a million lines would keep the interpreter from the loop until all were searched.
    for text in (text for text in request.lines or request.spec.command if mentions(text)):
        for place, words in enumerate(shell.commands(text)):
            if (name := chosen(words)) and request.lines and place == 0:
                raise Refused(
                    f"a line starts by setting {name}, which gpuce sets itself; "
                    "leave it out, and each job gets cards of its own"
                )
            later = later or name
    return [f"the command sets {later}, so it may use another job's cards; leave that out"] if later else []


def reference_warnings(request: Request, node_adds: bool) -> list[str]:
    """If `node_adds` variables of its own, only the shepherd can say which are unset."""
    spec, referring = request.spec, request.context["referring"]
    inherited = inherited_variables(request.context, spec.clean_env, spec.sandbox is not None)
    known = {*inherited, *OWN_NAMES, *mask_variables()}
    warnings = [] if node_adds else [unset_warning(variable, known) for variable in referring]
    warnings += [
        f"{variable['where']}: it extends the variable's value outside the container, not the image's"
        for variable in referring
        if spec.image and variable["name"] in known.intersection(map(referred_to, variable["pieces"][1::2]))
    ]
    return list(dict.fromkeys(filter(None, warnings)))


def check_size(spec: JobSpec, context: Context) -> list[str]:
    """Refuses what cannot fit. Another machine's stack limit is unknown, so there it may only warn."""
    inherited = {} if spec.clean_env or spec.image else context["environ"]
    texts = [
        *spec.command,
        *(f"{name}={value}" for name, value in (inherited | context.get("named", {})).items()),
    ]
    size = len(os.fsencode("".join(texts))) + _OVERHEAD * len(texts)
    stack = context.get("limits", {}).get("STACK", resource.getrlimit(resource.RLIMIT_STACK))[0]
    room = _MOST_ROOM if stack < 0 else min(max(stack // 4, _LEAST_ROOM), _MOST_ROOM)
    if size <= room:
        return []
    problem = (
        f"the job's variables and arguments come to {format_size(size)}, and Linux allows {format_size(room)}; "
        "put the data in a file, and give the program its name"
    )
    if size > _MOST_ROOM or (spec.target == "local" and not spec.image):
        raise Refused(problem)
    return [problem]
