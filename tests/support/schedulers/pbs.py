"""Torque 6.1 with pbs_sched or Maui, and OpenPBS 23."""

import json
import os
import pwd
import re
import sys
import time

from tests.support.schedulers.engine import Cluster, Job, Rejected, directives, options


class PBS(Cluster):
    programs = ("qsub", "qstat", "qdel", "qhold", "qrls", "pbsnodes")
    refusal = "qsub: {}"

    def over_limit(self):
        return Rejected(self.too_many, 38)

    def qsub(self, words):
        usage = Rejected("usage: qsub [-a date_time] [-A account_string] ...", 2)
        valued = f"-N -q -A -l -r -o -e -m -W {self.array_option}"
        given, (path,) = options(words, valued, self.qsub_flags, usage)
        with open(path) as file:
            script = file.read()
        stated, rest = options(directives(script, "#PBS"), valued, self.qsub_flags, usage)
        if rest:
            raise Rejected(f"qsub: directive error: {' '.join(rest)}", 1)
        request = {key: stated.get(key, []) + given.get(key, []) for key in stated | given}
        name = request.get("-N", [path])[-1]
        if not re.fullmatch(r"[A-Za-z][\w.+-]*", name, re.ASCII):
            raise Rejected("qsub: illegal -N value", 2)
        if request.get("-q", ["batch"])[-1] != "batch":
            raise Rejected(*self.unknown_queue)
        limits = dict(term.split("=", 1) for value in request.get("-l", []) for term in value.split(","))
        fields = {"name": name, "request": request, "state": "held" if "-h" in request else "waiting"}
        if "walltime" in limits:
            hours, minutes, seconds = map(int, limits["walltime"].split(":"))
            fields["seconds"] = 3600 * hours + 60 * minutes + seconds
        first, last = map(int, request.get(self.array_option, ["0-0"])[-1].split("-"))
        number = self.enqueue(script, range(first, last + 1), **fields, **self.resources(limits, request))
        print(f"{number}{'[]' if last else ''}.head")

    def qdel(self, words):
        return self._control("qdel", words, lambda job: self.end(job, "deleted"))

    def qhold(self, words):
        return self._control("qhold", words, lambda job: self._move(job, "waiting", "held"))

    def qrls(self, words):
        return self._control("qrls", words, lambda job: self._move(job, "held", "waiting"))

    def _move(self, job, before, after):
        job.state = after if job.state == before else job.state

    def _control(self, program, words, act):
        status = 0
        for word in words:
            jobs = [job for job in self.kept() if word in (job_id(job), array_id(job))]
            if not (unfinished := [job for job in jobs if job.state != "ended"]):
                message, status = self.finished_job if jobs else self.unknown_job
                print(f"{program}: {message} {word}", file=sys.stderr)
            for job in unfinished:
                act(job)
        return status

    def kept(self):
        """An array stays whole until its last task ends."""
        alive = {job.number for job in self.jobs if job.state != "ended"}
        return [job for job in self.jobs if self.site["history"] or job.number in alive]

    def shows(self, job):
        """This host is not the server's, so root is like any user unless it is an operator."""
        operator = os.getuid() == 0 and self.site.get("operators") == f"root@{os.uname().nodename}"
        return self.site.get("query_other_jobs") or operator or job.uid == os.getuid()

    def print_server(self):
        record = {"server_state": "Active", "managers": "root@head"}
        record |= {key: self.site[key] for key in ("query_other_jobs", "operators") if key in self.site}
        print("Server: head", *(f"    {key} = {value}" for key, value in record.items()), "", sep="\n")

    def variables(self, job):
        task = {self.task_variable: str(job.task)} if job.task else {}
        return {"PBS_JOBID": job_id(job), "PBS_O_WORKDIR": job.cwd, "PBS_JOBNAME": job.name, **task}

    def attributes(self, job, ended):
        letter = {"waiting": "Q", "held": "H", "running": "R", "suspended": "S", "ended": ended}[job.state]
        record = {"Job_Name": job.name, "job_state": letter, "queue": "batch"}
        record |= {"Job_Owner": f"{pwd.getpwuid(job.uid).pw_name}@head", **times(ctime=job.submitted_at)}
        if job.held:
            record["exec_host"] = "+".join(f"{node}/{self.slots(job.cpus)}" for node in job.held)
        return record | {"Variable_List": f"PBS_O_QUEUE=batch,PBS_O_WORKDIR={job.cwd},PBS_O_HOST=head"}


class Torque(PBS):
    array_option, task_variable, qsub_flags = "-t", "PBS_ARRAYID", "-h"
    unknown_queue = "qsub: submit error (Unknown queue MSG=requested queue not found)", 172
    too_many = "qsub: submit error (Maximum number of jobs already in queue for user MSG=queue batch)"
    unknown_job = "nonexistent job id:", 153
    finished_job = "Request invalid for state of job MSG=invalid state for job - COMPLETE", 170

    def slots(self, cpus):
        return "0" if cpus == 1 else f"0-{cpus - 1}"

    def resources(self, limits, request):
        """Like the real one, it accepts requests for GPUs in other systems' words, and gives none."""
        count, *words = limits.get("nodes", "1").split(":")
        fields = {"nodes": int(count), "features": []}
        for word in words:
            key, _, value = word.partition("=")
            if key in ("ppn", "gpus"):
                fields["cpus" if key == "ppn" else key] = int(value)
            elif word == "prohibited" and "gpus" in fields:
                raise Rejected("qsub: submit error (Invalid gpu mode requested.)", 68)
            elif not ("gpus" in fields and re.fullmatch("default|shared|exclusive(_process|_thread)?", word)):
                fields["features"].append(word)
        if not self.place(Job(**fields), ever=True):
            reason = (
                "cannot locate feasible nodes (nodes file is empty, all systems are busy, or no nodes have"
            )
            raise Rejected(f"qsub: submit error (Job exceeds queue resource limits MSG={reason} ...))", 190)
        return fields

    def assigned(self, job):
        return [(node, index) for node, indices in (job.held or {}).items() for index in reversed(indices)]

    def variables(self, job):
        with open(f"{self.folder}/{job_id(job)}gpu", "w") as file:
            file.writelines(f"{node}-gpu{index}\n" for node, index in self.assigned(job))
        if "driver" in self.site:
            self._set_modes(job, *self.site["driver"])
        # As in a build with cgroups, there is no CUDA_VISIBLE_DEVICES.
        return super().variables(job) | {"PBS_GPUFILE": file.name, "PBS_O_WORKDIR": job.cwd.partition(",")[0]}

    def _set_modes(self, job, table, uuids):
        """In the stand-in driver's table. A job that names no mode gets the exclusive one."""
        mode = 0 if re.search(":(default|shared)", " ".join(job.request["-l"])) else 3
        with open(table, "a") as file:
            file.writelines(f"set uuid={uuids[index]} mode={mode}\n" for _, index in self.assigned(job))

    def record(self, job):
        record = self.attributes(job, "C")
        record["Job_Name"] += f"-{job.task}" if job.task else ""
        if gpus := self.assigned(job):
            record["exec_gpus"] = "+".join(f"{node}-gpu/{index}" for node, index in gpus)
        if job.state == "waiting":
            record["comment"] = "Not Running: Not enough of the right type of nodes are available"
        record |= times(start_time=job.started_at, comp_time=job.ended_at)
        if job.exit is not None:
            record["exit_status"] = {"deleted": 271, "time": -11}.get(job.cause, job.exit)
        return record | dict(value.split("=", 1) for value in job.request.get("-W", []))

    def qstat(self, words):
        given, ids = options(words, "", "-x -f -t -B --version", Rejected("usage: qstat [-f [-1]] ...", 2))
        if "--version" in given:
            return print("Version: 6.1.3")
        if "-B" in given:
            return self.print_server()
        status = 0
        for wanted in map(whole_id, ids) if ids else [None]:
            jobs = [job for job in self.kept() if wanted in (None, job_id(job), array_id(job))]
            records = {
                job_id(job): self.record(job)
                for job in filter(self.shows, jobs)
                if "-t" in given or not job.task
            }
            if wanted and not jobs:
                status = 153
                print(f"qstat: Unknown Job Id Error {wanted}", file=sys.stderr)
            elif "-x" in given:
                print(f'<?xml version="1.0"?>\n<Data>{"".join(map(self._xml, records.items()))}</Data>')
            else:
                print_jobs(records)
        return status

    def _xml(self, item):
        def escaped(value):
            return value if self.site.get("careless") else value.replace("&", "&amp;").replace("<", "&lt;")

        fields = {"Job_Id": item[0], **item[1]}
        return (
            f"<Job>{''.join(f'<{key}>{escaped(str(value))}</{key}>' for key, value in fields.items())}</Job>"
        )

    def pbsnodes(self, words):
        options(words, "", "-a", Rejected("usage: pbsnodes [-{c|d|l|o|p|r}] ...", 1))
        for name, shape in self.site["nodes"].items():
            jobs = [job for job in self.jobs if job.state == "running" and name in job.held]
            taken = [index for job in jobs for node, index in self.assigned(job) if node == name]
            cards = [
                f"gpu[{index}]=gpu_id=0000:0{4 + index}:00.0;gpu_product_name=Tesla K80;gpu_memory_total=11441 MB;"
                f"gpu_memory_used=0 MB;gpu_mode=Default;gpu_state={'Shared' if index in taken else 'Unallocated'};"
                "gpu_utilization=0%;gpu_temperature=35 C"
                for index in reversed(range(shape["gpus"]))
            ]
            record = {
                "state": "free",
                "np": shape["cpus"],
                "properties": ",".join(shape["features"]),
                "jobs": ",".join(f"{self.slots(job.cpus)}/{job_id(job)}" for job in jobs),
                "status": "opsys=linux,physmem=24681188kb,ncpus=2",
                "gpus": shape["gpus"],
                "gpu_status": ",".join([*cards, "driver_ver=384.81"]),
            }
            print_node(name, record)


class Maui(Torque):
    programs = (*PBS.programs, "showq")

    def resources(self, limits, request):
        fields = super().resources(limits, request)
        if "gpus" in fields:
            fields["features"].append("gpus")  # It waits for ever.
        gres = re.search(r"x=GRES:gpu@(\d+)", " ".join(request.get("-W", [])))
        return fields | {"gpus": int(gres[1]) * fields.get("cpus", 1) if gres else 0}

    def assigned(self, job):
        return []


class OpenPBS(PBS):
    programs = (*PBS.programs, "qselect")
    array_option, task_variable, qsub_flags = "-J", "PBS_ARRAY_INDEX", "-h -f"
    unknown_queue = "qsub: Unknown queue", 170
    too_many = "qsub: Maximum number of jobs in 'Q' state for user alice already in complex"
    unknown_job, finished_job = ("Unknown Job Id", 153), ("Job has finished", 35)

    def slots(self, cpus):
        return "0" if cpus == 1 else f"0*{cpus}"

    def resources(self, limits, request):
        """Like the real one, it accepts a request that no node can meet."""
        gpus = self.site.get("resource", "ngpus")
        if "gpus" in limits.get("nodes", ""):
            raise Rejected("qsub: node(s) specification error", 241)
        if "-J" in request and request.get("-r") == ["n"]:
            raise Rejected("qsub: cannot submit non-rerunable Array Job", 2)
        for name in limits.keys() & {gpus, "ncpus", "mem"} if "select" in limits else ():
            raise Rejected(
                f'qsub: "-lresource=" cannot be used with "select" or "place", resource is: {name}', 5
            )
        count, *terms = limits.get("select", "1").split(":")
        chunk = dict(term.split("=") for term in terms)
        for name in chunk.keys() - {gpus, "ncpus", "mem", "gpu_model", "host"}:
            raise Rejected(f"qsub: Unknown resource: {name}", 187)
        features = [chunk[name] for name in ("gpu_model", "host") if name in chunk]
        numbers = {"nodes": count, "cpus": chunk.get("ncpus", 1), "gpus": chunk.get(gpus, 0)}
        return {key: int(value) for key, value in numbers.items()} | {"features": features}

    def qselect(self, words):
        given, _ = options(words, "-N", "-x", Rejected("usage: qselect ...", 2))
        jobs = self.kept() if "-x" in given else self.listed()
        found = [job for job in filter(self.shows, jobs) if job.name == given["-N"][-1]]
        for name in dict.fromkeys(map(array_id, found)):
            print(name)

    def qhold(self, words):
        if tasks := [word for word in words if re.search(r"\[\d+\]", word)]:
            raise Rejected(f"qhold: Invalid request {tasks[0]}", 156)
        return super().qhold(words)

    def listed(self):
        alive = {job.number for job in self.jobs if job.state != "ended"}
        return [job for job in self.jobs if job.number in alive]

    def record(self, job):
        record = self.attributes(job, "X" if job in self.listed() else "F")
        if job.task and job.state == "held":
            record |= {"job_state": "Q", "Hold_Types": "u"}
        if job.state == "waiting":
            verdict = "Not Running" if self.place(job, ever=True) else "Can Never Run"
            record["comment"] = f"{verdict}: Insufficient amount of resource: ngpus (R: {job.gpus} A: 0 T: 2)"
        if job.state == "ended":
            record["substate"] = 91 if job.cause == "deleted" else 93 if job.exit else 92
        record |= {"Resource_List.ncpus": job.cpus * job.nodes, "Resource_List.ngpus": job.gpus * job.nodes}
        record |= times(stime=job.started_at, obittime=job.ended_at)
        if job.exit is not None:
            record["Exit_status"] = {"deleted": 271, "time": -29}.get(job.cause, job.exit)
        return record

    def qstat(self, words):
        usage = Rejected("usage: \nqstat [-f] [-J] [-p] [-t] [-x] ...", 2)
        modern = not self.site.get("old")
        given, ids = options(words, "-F" * modern, "-x -f -t -B --version" + " -E" * modern, usage)
        if "--version" in given:
            return print("pbs_version = 23.06.06")
        if "-B" in given:
            return self.print_server()
        if "-x" in given and not self.site["history"]:
            return print("qstat: PBS is not configured to maintain job history ", file=sys.stderr)
        status, records = 0, {}
        for wanted in map(whole_id, ids):
            jobs = [job for job in self.kept() if wanted in (job_id(job), array_id(job))]
            if not jobs:
                status = 153
                print(f"qstat: Unknown Job Id {wanted}", file=sys.stderr)
            elif "-x" not in given and jobs[0] not in self.listed():
                status = 35
                advice = "use -x or -H to obtain historical job information"
                print(f"qstat: {wanted} Job has finished, {advice}", file=sys.stderr)
            elif not (records and "-F" in given and "-E" not in given):
                records |= {
                    job_id(job): self.record(job)
                    for job in filter(self.shows, jobs)
                    if "-t" in given or not job.task
                }
        if "-F" in given:
            listing = {
                "pbs_version": "23.06.06",
                "pbs_server": "head",
                **({"Jobs": records} if records else {}),
            }
            print(json.dumps(listing, indent="\t"))
        else:
            print_jobs(records)
        return status

    def pbsnodes(self, words):
        options(words, "", "-av", Rejected("usage: pbsnodes [-{o|r}] ...", 1))
        gpus = self.site.get("resource", "ngpus")
        for name, shape in self.site["nodes"].items():
            available = {"gpu_model": shape["features"][0], "host": name, "mem": "24681188kb"}
            available |= {"ncpus": shape["cpus"], gpus: shape["gpus"]}
            record = {"state": "free"} | {f"resources_available.{key}": n for key, n in available.items()}
            print_node(name, record | {f"resources_assigned.{gpus}": shape["gpus"] - len(self.free(name)[0])})


def times(**moments):
    return {key: time.ctime(moment) for key, moment in moments.items() if moment}


def whole_id(word):
    return word if "." in word else f"{word}.head"


def job_id(job):
    return f"{job.number}[{job.task}].head" if job.task else f"{job.number}.head"


def array_id(job):
    return f"{job.number}[].head" if job.task else job_id(job)


def print_jobs(records):
    for name, record in records.items():
        print(f"Job Id: {name}")
        for key, value in record.items():
            print("\n\t".join(re.findall(r"(?s).{1,78}", f"    {key} = {value}")))
        print()


def print_node(name, record):
    print(name, *(f"     {key} = {value}" for key, value in record.items() if value != ""), "", sep="\n")
