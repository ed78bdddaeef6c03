"""LSF 10 and LSF 9, as their documents and other projects' recordings describe them."""

import json
import os
import pwd
import re
import signal
import sys
import time

from tests.support.schedulers.engine import Cluster, Rejected, directives, options

_TERMS = {
    "killed": "TERM_OWNER: job killed by owner",
    "time": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "preempted": "TERM_PREEMPT: job killed after preemption",
}
_WAITS = "Job's requirements for reserving resource not satisfied: 1 host;"
_TIME = "03/31-14:46:42"


class AnyLSF(Cluster):
    programs = (
        "bsub",
        "bjobs",
        "bhist",
        "bhosts",
        "lshosts",
        "bkill",
        "bstop",
        "bresume",
        "lsid",
        "lsclusters",
    )

    refusal = "{}\nRequest aborted by esub. Job not submitted."

    def over_limit(self):
        said = "User <alice>: Pending job threshold reached."
        while "LSB_NTRIES" not in os.environ:
            print(said, "Retrying in 60 seconds...", file=sys.stderr)
            time.sleep(60)
        return Rejected(f"{said} Job not submitted.", 255)

    def bsub(self, words):
        usage = Rejected("bsub: illegal option\nUsage: bsub [ options ] [ command [ argument ... ] ]", 255)
        given, command = options(words, self.bsub_options, "-rn -H", usage)
        # The directives of a script that is named, and not piped, are comments.
        script = f"#!/bin/sh\n{' '.join(command)}\n" if command else sys.stdin.read()
        request = options(directives(script, "#BSUB"), self.bsub_options, "-rn -H", usage)[0] | given
        if (queue := request.get("-q", ["normal"])[-1]) != "normal":
            raise Rejected(f"{queue}: No such queue. Job not submitted.", 255)
        bad = Rejected("Bad resource requirement syntax. Job not submitted.", 255)
        sections = {}
        for part in re.findall(r"\w+\[[^\]]*\]|\S+", " ".join(request.get("-R", []))):
            if not (match := re.fullmatch(r"(select|rusage|span)\[(.*)\]", part)):
                raise bad
            sections.setdefault(match[1], []).extend(match[2].split(":"))
        usage_of = dict(term.split("=") for term in sections.get("rusage", []))
        known = {feature for node in self.site["nodes"].values() for feature in node["features"]}
        if not (
            set(sections.get("select", [])) <= known and usage_of.keys() <= {"mem", "nmics", *self.counted}
        ):
            raise bad
        if not all(re.fullmatch(self.amount, amount) for amount in usage_of.values()):
            raise bad
        slots, span = (
            int(request.get("-n", [1])[-1]),
            dict(term.split("=") for term in sections.get("span", [])),
        )
        cpus = int(span.get("ptile", slots))
        name, first, last, throttle = re.fullmatch(
            r"([^\[\]]+)(?:\[(\d+)-(\d+)\](?:%(\d+))?)?", request["-J"][-1]
        ).groups()
        hours, _, minutes = request.get("-W", [""])[-1].rpartition(":")
        fields = {
            "name": name,
            "request": request,
            "environ": dict(os.environ),
            "state": "held" if "-H" in request else "waiting",
            "cpus": cpus,
            "nodes": slots // cpus,
            "features": sections.get("select", []),
            "throttle": throttle and int(throttle),
            "seconds": 3600 * int(hours or 0) + 60 * int(minutes or 0) or None,
        }
        tasks = range(int(first or 0), int(last or 0) + 1)
        number = self.enqueue(script, tasks, **fields, **self.gpu_request(request, usage_of))
        print(f"Job <{number}> is submitted to {'' if '-q' in request else 'default '}queue <normal>.")

    def variables(self, job):
        ours = {"LSB_JOBID": str(job.number), "LSB_JOBINDEX": str(job.task), "LS_SUBCWD": job.cwd}
        return job.environ | ours

    def lsid(self, words):
        print("IBM Spectrum LSF Standard 10.1.0.14\n\nMy cluster name is main\nMy master name is head")

    def lsclusters(self, words):
        print("CLUSTER_NAME   STATUS   MASTER_HOST               ADMIN    HOSTS  SERVERS")
        print(f"main           ok       head    {self.site['administrator']:>18}        2        2")

    def shows(self, job, given):
        """Jobs are as secret as SECURE_JOB_INFO_LEVEL can make them, and without -u they are the asker's."""
        if not self.site.get("shared"):
            return True
        if os.getuid() == 0:
            raise Rejected("User permission denied", 255)
        asker, owner = (pwd.getpwuid(uid).pw_name for uid in (os.getuid(), job.uid))
        return asker in (owner, self.site["administrator"]) and given.get("-u", [asker]) == [owner]

    def select(self, ids, given, forgotten=False):
        """The jobs, and a complaint for each id that has none."""
        kept = [job for job in self.jobs if forgotten or self.site["history"] or job.state != "ended"]
        kept = [job for job in kept if self.shows(job, given)]
        if name := given.get("-J", [None])[-1]:
            jobs = [job for job in kept if job.name == name]
            return jobs, [] if jobs else [f"Job <{name}> is not found"]
        found = {word: [job for job in kept if word in (str(job.number), job_id(job))] for word in ids}
        missing = [f"Job <{word}> is not found" for word, jobs in found.items() if not jobs]
        return [job for jobs in found.values() for job in jobs], missing

    def bjobs(self, words):
        usage = Rejected("bjobs: illegal option\nUsage: bjobs [-h] [-V] [-w | -l] [-a] ...", 255)
        given, ids = options(words, *self.bjobs_options, usage)
        jobs, missing = self.select(ids, given)
        if "-json" in given:
            records = [{key: fields(job)[key] for key in given["-o"][-1].upper().split()} for job in jobs]
            records += [{"JOBID": re.search(r"\d+", text)[0], "ERROR": text} for text in missing]
            return print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))
        if "-l" in given:
            print_long(jobs, with_status=True)
        elif jobs:
            print(
                "JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME  PROJ_NAME ..."
            )
            for job in jobs:
                host = (
                    ":".join(f"{job.cpus}*{node}".removeprefix("1*") for node in job.held or ()) or "   -    "
                )
                name = job.name + (f"[{job.task}]" if job.task else "")
                start, end = (clock("%m/%d-%H:%M:%S", at) for at in (job.started_at, job.ended_at))
                print(
                    f"{job.number:<7} alice   {stat(job):<5} normal     head {host} {name} {_TIME} default "
                    f"000:00:00.00 0 0 - {start} {end}"
                )
        return complain(missing)

    def bhist(self, words):
        given, ids = options(words, "-n -u -J", "-a -l", Rejected("Usage: bhist [-h] [-V] [-l] ...", 255))
        jobs, _ = self.select(ids, given, forgotten=True)
        print_long(jobs, with_status=False)
        return complain([] if jobs else ["No matching job found"])

    def bkill(self, words):
        return self._control(words, "terminated", lambda job: self.end(job, "killed"))

    def bstop(self, words):
        moves = {"waiting": "held", "running": "suspended"}
        return self._control(words, "stopped", lambda job: self._move(job, moves, signal.SIGSTOP))

    def bresume(self, words):
        moves = {"held": "waiting", "suspended": "running"}
        return self._control(words, "resumed", lambda job: self._move(job, moves, signal.SIGCONT))

    def _move(self, job, moves, number):
        job.state = moves.get(job.state, job.state)
        self.send(job, number)

    def _control(self, words, done, act):
        jobs, missing = self.select(words, {})
        complaints = [text.replace(" is not found", ": No matching job found") for text in missing]
        for job in jobs:
            if job.state == "ended":
                complaints.append(f"Job <{job_id(job)}>: Job has already finished")
            else:
                act(job)
                print(f"Job <{job_id(job)}> is being {done}")
        return complain(complaints)

    def lshosts(self, words):
        print("HOST_NAME      type    model  cpuf ncpus maxmem maxswp server RESOURCES")
        for name, node in self.site["nodes"].items():
            print(
                f"{name}  X86_64 Intel_EM  60.0  {node['cpus']}  23.5G  -  Yes ({' '.join(node['features'])})"
            )
        print("login  UNKNOWN UNKNOWN_   1.0     -      -      -     No ()")

    def bhosts(self, words):
        given, _ = options(
            words, "", self.bhosts_flags, Rejected("Usage: bhosts [-h] [-V] [-e | -l | -w] ...", 255)
        )
        if "-gpu" in given:
            return self.print_gpus()
        if "-s" not in given:
            print("HOST_NAME          STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV")
            for name, node in self.site["nodes"].items():
                print(f"{name}  ok  -  {node['cpus']}  0  0  0  0  0")
            return None
        rows = [(*row, name) for name in self.site["nodes"] for row in self.amounts(name)]
        if rows:
            print("RESOURCE                 TOTAL       RESERVED       LOCATION")
        for resource, total, reserved, name in rows:
            print(f"{resource:<24} {total - reserved:<11.1f} {reserved:<14.1f} {name}")
        return complain([] if rows else ["No shared resource found"])

    def amounts(self, name):
        mics = self.site["nodes"][name].get("mics")
        return [("nmics", mics, 0)] if mics else []


class LSF(AnyLSF):
    programs = (*AnyLSF.programs, "lsload")
    bsub_options, bhosts_flags = "-J -q -P -R -n -W -o -gpu", "-w -X -s -gpu"
    bjobs_options = "-J -o -u", "-a -w -W -l -json"
    counted, amount = (), r"[\d.]+([MG]B)?(/host)?"

    def gpu_request(self, request, usage_of):
        if "-gpu" not in request:
            return {}
        grammar = {
            "num": r"[1-9]\d*",
            "mode": "shared|exclusive_process",
            "mps": "yes|no",
            "j_exclusive": "yes|no",
            "gmodel": r"\w+",
            "gmem": r"\d+[MG]",
        }
        keys = dict(term.split("=") for term in request["-gpu"][-1].split(":"))
        if not all(key in grammar and re.fullmatch(grammar[key], value) for key, value in keys.items()):
            raise Rejected("Bad GPU requirement syntax. Job not submitted.", 255)
        memory = int(keys.get("gmem", "0M")[:-1]) * (1024 if keys.get("gmem", "").endswith("G") else 1)
        # What no card can meet is accepted, and waits for ever.
        hopeless = keys.get("gmodel", "TeslaK80") != "TeslaK80" or memory > 11300
        return {"gpus": 99 if hopeless else int(keys.get("num", 1))}

    def variables(self, job):
        mask = ",".join(map(str, next(iter(job.held.values()))))
        return super().variables(job) | ({"CUDA_VISIBLE_DEVICES": mask} if mask else {})

    def cards(self):
        for name, node in self.site["nodes"].items():
            for index in range(node["gpus"]):
                yield f"{'' if index else name:<20} {index}", int(index not in self.free(name)[0])

    def print_gpus(self):
        print("HOST_NAME            GPU_ID       MODEL     MUSED      MRSV  NJOBS    RUN   SUSP    RSV")
        for start, jobs in self.cards():
            print(f"{start}  TeslaK80  0M  0M  {jobs}  {jobs}  0  0")

    def lsload(self, words):
        columns = "model mode temp ecc ut mut power mtotal mused pstate status error"
        print("HOST_NAME  gpuid", *(f"gpu_{column}" for column in columns.split()))
        for start, _ in self.cards():
            print(f"{start}  TeslaK80  0  35C  0  0%  0%  25972  11.1G  0M  0  ok  -")


class LegacyLSF(AnyLSF):
    """Its GPUs are all in the exclusive-process mode, and it assigns none."""

    bsub_options, bhosts_flags = "-J -q -P -R -n -W -o", "-w -X -s"
    bjobs_options = "-J -u", "-a -w -W -l"
    counted, amount = ("ngpus_shared", "ngpus_excl_p", "ngpus_excl_t"), r"[\d.]+"

    def gpu_request(self, request, usage_of):
        hopeless = usage_of.keys() & {"ngpus_shared", "ngpus_excl_t"}
        return {"gpus": 99 if hopeless else int(usage_of.get("ngpus_excl_p", 0))}

    def amounts(self, name):
        gpus = self.site["nodes"][name]["gpus"]
        reserved = gpus - len(self.free(name)[0])
        modes = [("ngpus_shared", 0, 0), ("ngpus_excl_p", gpus, reserved), ("ngpus_excl_t", 0, 0)]
        return [("ngpus", gpus, 0), *modes, *super().amounts(name)]


def job_id(job):
    return f"{job.number}[{job.task}]" if job.task else str(job.number)


def stat(job):
    ended = "DONE" if job.exit == 0 and not job.cause else "EXIT"
    return {"waiting": "PEND", "held": "PSUSP", "running": "RUN", "suspended": "USUSP"}.get(job.state, ended)


def clock(form, moment):
    return time.strftime(form, time.localtime(moment)) if moment else "-"


def fields(job):
    return {
        "JOBID": str(job.number),
        "JOBINDEX": str(job.task or ""),
        "STAT": stat(job),
        "FIRST_HOST": next(iter(job.held or ()), ""),
        "EXIT_REASON": _TERMS.get(job.cause, "") if job.state == "ended" else "",
        "EXIT_CODE": str(job.exit or ""),
        "JOB_NAME": job.name,
        "SUB_CWD": job.cwd,
        "GPU_ALLOC": ";".join(
            f"{node}:{','.join(map(str, cards))}" for node, cards in (job.held or {}).items() if cards
        ),
        "PEND_REASON": _WAITS if job.state == "waiting" else "",
    }


def print_long(jobs, with_status):
    for job in jobs:
        status = f"Status <{stat(job)}>, " if with_status else ""
        lines = [
            f"Job <{job_id(job)}>, Job Name <{job.name}>, User <alice>, Project <default>, {status}Command <...>"
        ]
        asked = " ".join(job.request.get("-R", []))
        events = [
            (time.time(), f"Submitted from host <head>, CWD <{job.cwd}>, Requested Resources <{asked}>;")
        ]
        if job.held:
            hosts = " ".join(f"<{job.cpus}*{node}>" for node in job.held)
            given = f"rusage[ngpus_physical={job.gpus}.00/host]" if "-gpu" in job.request else asked
            dispatch = (
                f"Dispatched {job.cpus * job.nodes} Task(s) on Host(s) {hosts}, Effective RES_REQ <{given}>;"
            )
            events.append((job.started_at, dispatch))
        if stat(job) == "DONE":
            events.append((job.ended_at, "Done successfully. The CPU time used is 0.0 seconds;"))
        elif stat(job) == "EXIT":
            events.append(
                (job.ended_at, f"Exited with exit code {job.exit}. The CPU time used is 0.0 seconds;")
            )
            events += [(job.ended_at, f"Completed <exit>; {_TERMS[job.cause]}.")] if job.cause else []
        lines += [f"{time.ctime(moment)[:-5]}: {event}" for moment, event in events]
        lines += [" PENDING REASONS:", f" {_WAITS}"] if with_status and job.state == "waiting" else []
        for line in ["", *lines, ""]:
            print(("\n" + " " * 21).join([line[:79], *re.findall(".{1,58}", line[79:])]))
        print("-" * 78)


def complain(complaints):
    for text in complaints:
        print(text, file=sys.stderr)
    return 255 if complaints else 0
