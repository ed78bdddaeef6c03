"""`gpuce cancel`, `hold`, `release`, `suspend`, `resume`, `retry` and `purge`."""

from __future__ import annotations

import time
from functools import partial

from gpuce.cli.output import note, print_json
from gpuce.cli.parsing import Parser, selection
from gpuce.connections import connection
from gpuce.model.units import counted

# Most programs end at once, and then the next command shows them as cancelled.
_CANCEL_PATIENCE = 2.0


def _control(verb: str, done: str, state: str, parser: Parser, arguments: list[str]) -> int:
    parser.examples(
        f"gpuce {verb} 12 15-20", f"gpuce {verb} sweep:12 --state {state}", f"gpuce {verb} --name train"
    )
    parser.add_selection("all your jobs that this applies to")
    parser.add_json()
    parsed = parser.parse(arguments)
    daemon = connection()
    result = daemon.call("control", verb=verb, asked_at=time.time(), **selection(parsed))
    if (
        verb == "cancel"
        and not daemon.call("wait", ids=result["changed"], timeout=_CANCEL_PATIENCE, strict=False)["done"]
    ):
        done = "stopping"
    if parsed.json:
        print_json(result)
    elif result["count"]:
        listed = ", ".join(result["changed"][:10]) + (", ..." if len(result["changed"]) > 10 else "")
        print(
            f"{done} job {listed}"
            if result["count"] == 1
            else f"{done} {counted(result['count'], 'job')}: {listed}"
        )
    elif not result["problems"]:
        note(f"there was nothing to {verb}")
    for problem in result["problems"]:
        note(problem)
    return 2 if result["problems"] else 0


cancel = partial(_control, "cancel", "cancelled", "waiting")
hold = partial(_control, "hold", "held", "waiting")
release = partial(_control, "release", "released", "held")
suspend = partial(_control, "suspend", "suspended", "running")
resume = partial(_control, "resume", "resumed", "suspended")
retry = partial(_control, "retry", "requeued", "failed")
purge = partial(_control, "purge", "purged", "succeeded")
