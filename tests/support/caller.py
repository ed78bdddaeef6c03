"""Uses one connection to a host, from inside a lab: `caller.py ADDRESS TIMEOUT attended|unattended`.

Each line of its input is a step, and each gets a line of JSON: `{"result": ...}` or `{"error": ...}`.
"""

import json
import os
import sys

from gpuce.api import calls
from gpuce.connections.opening import open_host
from gpuce.model.errors import Unreachable

address, timeout, manner = sys.argv[1:]
connection = open_host(address, os.environ, None, float(timeout), manner == "unattended")
steps = {
    "node": lambda: connection.greeting()["node"],
    "pid": lambda: connection.call(calls.STATUS, {})["pid"],
    "run": lambda: connection.ssh.run("echo in").stdout.decode().split()[-1],
    "login": connection.ssh.log_in,
    "logout": connection.ssh.log_out,
}
with connection:
    for line in sys.stdin:
        try:
            outcome = {"result": steps[line.strip()]()}
        except Unreachable as error:
            outcome = {"error": str(error)}
        print(json.dumps(outcome), flush=True)
