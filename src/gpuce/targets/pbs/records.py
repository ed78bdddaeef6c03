"""The three forms in which PBS lists jobs and nodes, each read into attributes by name. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from gpuce.targets.batch.rows import from_json
from gpuce.targets.batch.shell import unexpected

Records = dict[str, dict[str, Any]]

_ATTRIBUTE = re.compile(r" {4,5}([\w.-]+) = ?(.*)")
_JOB = re.compile(r"Job Id: (\S+)\s*")
_SERVER = re.compile(r"Server: (\S+)\s*")
_NODE = re.compile(r"(\S+)\s*")
# PBS may print a user's text unescaped. If one of these comes twice, nothing tells which is PBS's own.
_DECISIVE = {
    *("job_state", "exit_status", "Exit_status", "start_time", "stime", "comp_time", "obittime"),
    *("Job_Owner", "ctime"),
}


def jobs_from_xml(reply: str) -> Records:
    """Torque's `qstat -x`, which prints a document for each id that it is given."""
    jobs = {}
    for document in _documents(reply):
        for job in document.iterfind("Job"):
            attributes = {child.tag: child.text or "" for child in job}
            attributes |= {
                f"Resource_List.{one.tag}": one.text or "" for one in job.iterfind("Resource_List/*")
            }
            repeats = any(len(job.findall(name)) > 1 for name in ("Job_Id", *_DECISIVE))
            if "Job_Id" not in attributes or attributes["Job_Id"] in jobs or repeats:
                raise unexpected("PBS", reply)
            jobs[attributes["Job_Id"]] = attributes
    return jobs


def jobs_from_json(reply: str) -> Records:
    """OpenPBS's `qstat -f -F json`, which has no key `Jobs` if there are none."""
    try:
        document = from_json(reply, lambda key: key in _DECISIVE or key == "Jobs" or key[:1].isdecimal())
    except ValueError:
        raise unexpected("PBS", reply) from None
    if not isinstance(document, dict) or "pbs_version" not in document:
        raise unexpected("PBS", reply)
    jobs: Records = document.get("Jobs", {})
    return jobs


def jobs_from_text(reply: str) -> Records:
    """`qstat -f` of any PBS."""
    return _blocks(reply, _JOB, "job_state")


def servers_from_text(reply: str) -> Records:
    """`qstat -B -f` of any PBS."""
    return _blocks(reply, _SERVER, "server_state")


def nodes_from_text(reply: str) -> Records:
    """`pbsnodes -a` of any PBS."""
    return _blocks(reply, _NODE, "state")


def _documents(reply: str) -> Iterator[ElementTree.Element]:
    for text in filter(None, map(str.strip, re.split(r"<\?xml [^>]*\?>", reply))):
        try:
            # Older releases do not declare their documents, so one part may hold several.
            whole = ElementTree.fromstring(f"<all>{text}</all>")
        except ElementTree.ParseError:
            raise unexpected("PBS", reply) from None
        if whole.text or any(document.tag != "Data" for document in whole):
            raise unexpected("PBS", reply)
        yield from whole


def _blocks(reply: str, heading: re.Pattern[str], required: str) -> Records:
    """A long value is wrapped with a tab. Any other stray line follows a newline that is part of a value."""
    records: Records = {}
    record: dict[str, str] | None = None
    key, after_gap = None, True
    for line in reply.split("\n"):
        if after_gap and (match := heading.fullmatch(line)):
            if match[1] in records:
                raise unexpected("PBS", line)
            record, key = records.setdefault(match[1], {}), None
        elif record is not None and (match := _ATTRIBUTE.fullmatch(line)) and match[1] not in record:
            key = match[1]
            record[key] = match[2]
        elif record is not None and match and match[1] in _DECISIVE:
            raise unexpected("PBS", line)
        elif record is not None and key is not None and line:
            record[key] += line[1:] if line.startswith("\t") else "\n" + line
        elif line.strip():
            raise unexpected("PBS", line)
        after_gap = not line.strip()
    if not all(required in record for record in records.values()):
        raise unexpected("PBS", reply)
    return records
