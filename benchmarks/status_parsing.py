"""The cost of reading PBS's and LSF's status replies: python -m benchmarks.status_parsing"""

import json
import re
import time
from pathlib import Path
from xml.etree import ElementTree

from gpuce.targets.lsf import listings
from gpuce.targets.pbs import openpbs, records, torque

JOBS = 10_000
ROUNDS = 3
RECORDINGS = Path(__file__).parents[1] / "tests/targets/pbs/recordings"


def torque_xml(count, between=""):
    job = re.search("<Job>.*?</Job>", (RECORDINGS / "torque/qstat-x.running-queued-held.xml").read_text())[0]
    return f"<Data>{between.join(job.replace('>0.node01<', f'>{n}.node01<') for n in range(count))}</Data>"


def torque_documents(count):
    return torque_xml(count, '</Data>\n<?xml version="1.0"?>\n<Data>')


def each_document(reply):
    return [ElementTree.fromstring(line) for line in reply.splitlines()[::2]]


def pbs_text(count):
    job = (RECORDINGS / "openpbs/qstat-f.active.txt").read_text().partition("\n\n")[0]
    return "".join(job.replace("Id: 1.", f"Id: {n}.") + "\n\n" for n in range(count))


def openpbs_json(count):
    reply = json.loads((RECORDINGS / "openpbs/qstat-f-json.active.json").read_text())
    return json.dumps(
        reply | {"Jobs": {f"{n}.node01": reply["Jobs"]["2.node01"] for n in range(count)}}, indent="\t"
    )


def lsf_json(count):
    def job(n):
        waits = n % 2
        return {
            "JOBID": str(n),
            "JOBINDEX": "",
            "STAT": "PEND" if waits else "RUN",
            "FIRST_HOST": "" if waits else f"node{n % 1000}",
            "EXIT_REASON": "",
            "PEND_REASON": f"Job slot limit reached: {n % 50} hosts;" if waits else "",
        }

    return json.dumps({"COMMAND": "bjobs", "JOBS": count, "RECORDS": list(map(job, range(count)))}, indent=2)


def lsf_table(count):
    row = "{} user RUN short login node{} train.tag 03/31-14:46:42 default 000:00:00.00 2 32 25156 03/31-14:46:44 -\n"
    return "".join(row.format(n, n % 1000) for n in range(count))


def lsf_long(count):
    job = (
        f"Job <{{}}>, Job Name <train.tag>, User <user>, Status <EX\n{' ' * 21}IT>, Queue <short>\n"
        "Tue Dec  2 21:39:12: Dispatched to <node{}>;\nTue Dec  2 21:39:17: Completed <exit>; TERM_OWNER: killed.\n\n"
    )
    return "".join(job.format(n, n % 1000) for n in range(count))


# Each format's replies, gpuce's parser, and what the standard library has for it.
FORMATS = {
    "Torque XML": (
        torque_xml,
        lambda text: torque.statuses(records.jobs_from_xml(text)),
        ElementTree.fromstring,
    ),
    "Torque XML, one a job": (
        torque_documents,
        lambda text: torque.statuses(records.jobs_from_xml(text)),
        each_document,
    ),
    "OpenPBS JSON": (openpbs_json, lambda text: openpbs.statuses(records.jobs_from_json(text)), json.loads),
    "PBS text": (pbs_text, lambda text: openpbs.statuses(records.jobs_from_text(text)), None),
    "LSF JSON": (lsf_json, listings.jobs_from_json, json.loads),
    "LSF table": (lsf_table, listings.jobs_from_table, None),
    "LSF long": (lsf_long, listings.jobs_from_long, None),
}


def seconds(parse, reply):
    def once():
        listings.status_of.cache_clear()
        began = time.process_time()
        parse(reply)
        return time.process_time() - began

    return min(once() for _ in range(ROUNDS))


def main():
    print(f"{'format':<24}{f'{JOBS:,} jobs':>12}{'x a tenth as many':>20}{'x the standard library':>25}")
    for name, (make, parse, standard) in FORMATS.items():
        few, many = make(JOBS // 10), make(JOBS)
        assert len(parse(many)) == JOBS
        took = seconds(parse, many)
        ratio = f"{took / seconds(standard, many):.2f}" if standard else "-"
        print(f"{name:<24}{took * 1000:>9.0f} ms{took / seconds(parse, few):>20.1f}{ratio:>25}")


if __name__ == "__main__":
    main()
