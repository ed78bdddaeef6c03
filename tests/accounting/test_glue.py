"""The description, as OpenLDAP loads it. Only slapadd and slapcat run, on files of the test's own."""

import base64
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuce.api import calls
from gpuce.api.publishing import ShareLimits
from gpuce.grid.glue.description import describe
from gpuce.grid.glue.ldif import render
from gpuce.model.errors import GpuceError
from gpuce.settings.site import SiteSettings
from tests.support import lab, needs, system
from tests.support.jobs import gated, open_gate

BOTH = '[serve]\nallow_targets = ["local", "%s"]\n'
ISSUER = '[[serve.issuers]]\nurl = "https://iam.example.org/"\nvo = "dteam"\nsubjects = { ann = "daemon" }\n'
ISSUER += 'audience = ["https://wlcg.cern.ch/jwt/v1/any", "https://ce.example.org:8443"]\n'
# Those that EGI's profile requires and GLUE's own schema does not.
REQUIRED = {
    "ComputingManager": "TotalPhysicalCPUs TotalLogicalCPUs",
    "ComputingShare": "DefaultWallTime DefaultCPUTime MaxSlotsPerJob MaxMainMemory GuaranteedMainMemory "
    "MaxVirtualMemory GuaranteedVirtualMemory EstimatedAverageWaitingTime EstimatedWorstWaitingTime "
    "FreeSlots UsedSlots",
    "ExecutionEnvironment": "CPUTimeScalingFactor WallTimeScalingFactor VirtualMemorySize OSName OSVersion",
}
STOCK = Path("/etc/ldap/schema/GLUE20.schema")
SITE = SiteSettings(name="EXAMPLE-SITE", host="ce.example.org", default_vo="biomed")
NO_LIMITS = dict.fromkeys(ShareLimits.__annotations__)


class Directory:
    def __init__(self, folder, schema, ldif):
        needs.programs("slapadd", "slapcat")
        if schema == "2.0" and not STOCK.exists():
            pytest.skip("needs the package glue-schema")
        path = STOCK if schema == "2.0" else needs.public("glue/GLUE2.1-draft.schema")
        folder = Path(tempfile.mkdtemp(dir=folder))
        self.conf = folder / "slapd.conf"
        self.conf.write_text(
            f"include /etc/ldap/schema/core.schema\ninclude {path}\nmodulepath /usr/lib/ldap\n"
            f'moduleload back_mdb\ndatabase mdb\nsuffix "o=glue"\ndirectory {folder}\ndbnosync\n'
        )
        self._run("slapadd", "-o", "value-check=yes", input=ldif)

    def _run(self, program, *words, input=""):
        done = subprocess.run([program, "-f", self.conf, *words], input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def search(self, condition):
        entries = []
        for text in filter(None, self._run("slapcat", "-o", "ldif_wrap=no", "-a", condition).split("\n\n")):
            entries.append(entry := {})
            for name, _, value in (line.partition(":") for line in text.splitlines()):
                plain = base64.b64decode(value[1:]).decode() if value[:1] == ":" else value[1:]
                entry.setdefault(name.removeprefix("GLUE2"), []).append(plain)
        return entries


def node(name, *states, queues=("gpu",), model="a100", **fields):
    card = {"kind": "gpu", "vendor": None, "model": model, "memory_bytes": 40 << 30, "queues": queues}
    card |= {"node": name, "node_cpus": 32, "node_memory_bytes": 256 << 30}
    return [{**card, "index": index, "state": state, **fields} for index, state in enumerate(states)]


CLUSTER = [
    *node("n1", "free", "allocated", "busy", "unhealthy"),
    *node("n2", *["drained"] * 4),
    *node("n3", "free", "free", queues=("gpu", "short"), model="k20m", memory_bytes=5 << 30),
    *node("n3", "allocated", queues=("gpu", "short"), model=None, kind="mic", memory_bytes=None),
]
JOBS = [
    {"queue": "short", "vo": "atlas", "state": "running", "count": 1},
    {"queue": "gpu", "vo": None, "state": "waiting", "count": 5},
    {"queue": None, "vo": None, "state": "held", "count": 2},
]


def described(site=SITE, drained=None, jobs=(), vos=("atlas", "biomed"), url=None, waits=(), **targets):
    """Each target is its devices, or the error that asking for them gives."""

    def call(row, params):
        if row is calls.OFFER:
            shares = [NO_LIMITS | {"vo": vo} for vo in vos or [None]]
            offers = [{"name": name, "shares": shares, "waits": waits, "traits": {}} for name in targets]
            return {"url": url, "vos": list(vos), "targets": offers}
        if row is calls.TARGETS:
            return [{"name": name, "kind": "slurm", "drained": drained, "jobs": jobs} for name in targets]
        if isinstance(targets[target := params["target"]], Exception):
            raise targets[target]
        return targets[target]

    return describe(SimpleNamespace(call=call), site, {})


def slots(description, vo="local"):
    """Free and used GPUs, by share."""
    names = {one["ID"]: one["Name"] for one in description["ComputingShare"] if one["ID"].endswith(vo)}
    return {
        names[one["ComputingShareID"]]: (one["FreeSlots"], one["UsedSlots"])
        for one in description["ComputingShareAccelerator"]
        if one["Type"] == "GPU" and one["ComputingShareID"] in names
    }


def test_only_an_idle_card_is_free_and_each_queue_has_its_share():
    description = described(jobs=JOBS, cluster=CLUSTER)
    assert slots(description, "atlas") == {"cluster/gpu": (3, 2), "cluster/short": (2, 0)}
    counts = [
        (one["Type"], one["TotalNumbers"], one["TotalSlots"], one["UsedSlots"])
        for one in description["ComputingManagerAccelerator"]
    ]
    assert counts == [("GPU", 10, 5, 2), ("MIC", 1, 1, 1)]
    jobs = [(one["RunningJobs"], one["WaitingJobs"]) for one in description["ComputingShare"]]
    assert jobs == [(0, 0), (0, 5), (1, 0), (0, 0)]
    assert description["ComputingService"][0]["TotalJobs"] == 8
    nodes = [
        (one["TotalInstances"], one["UnavailableInstances"]) for one in description["ExecutionEnvironment"]
    ]
    assert nodes == [(2, 1), (1, 0)]


def test_a_site_that_serves_no_vo_offers_none_and_counts_all_its_jobs():
    description = described(SiteSettings(name="S"), jobs=JOBS, vos=(), cluster=node("n1", "free"))
    assert description["MappingPolicy"] == description["AccessPolicy"] == []
    assert [share["TotalJobs"] for share in description["ComputingShare"]] == [8]


def test_waiting_times_come_from_recent_jobs_and_what_is_not_known_is_left_out():
    def share(*states, **facts):
        return described(cluster=node("n1", *states), **facts)["ComputingShare"][0]

    def estimates(one):
        return one["EstimatedAverageWaitingTime"], one["EstimatedWorstWaitingTime"]

    waits = [{"queue": None, "jobs": 4, "total_seconds": 400, "longest_seconds": 250}]
    assert estimates(share("free", waits=waits)) == (0, 0)
    assert (
        estimates(share("busy", waits=waits))
        == estimates(share("free", waits=waits, jobs=JOBS))
        == (100, 250)
    )
    unknown = share("busy")
    assert estimates(unknown) == (None, None)
    assert [unknown[name] for name in ("DefaultWallTime", "DefaultCPUTime", "MaxVirtualMemory")] == [None] * 3


def test_a_drained_target_has_nothing_free():
    description = described(drained="moving", cluster=node("n1", "free", "allocated"))
    assert slots(description, "atlas") == {"cluster/gpu": (0, 1)}
    assert description["ComputingEndpoint"][0]["ServingState"] == "draining"


def test_the_draft_has_accelerator_entries_and_counters(folder):
    split = node("n4", "free", "free", "busy", model="A100 MIG 1g.10gb", index=0, memory_bytes=10 << 30)
    ldap = Directory(folder, "2.1", render(described(cluster=CLUSTER + split), "2.1"))
    (large,) = ldap.search("(GLUE2AcceleratorEnvironmentMemory>=20000)")
    assert large["AcceleratorEnvironmentModel"] == ["a100"]
    (nodes,) = ldap.search(
        f"(GLUE2ResourceID={large['AcceleratorEnvironmentExecutionEnvironmentForeignKey'][0]})"
    )
    assert nodes["ExecutionEnvironmentAcceleratorEnvironmentForeignKey"] == large["AcceleratorEnvironmentID"]
    assert nodes["ExecutionEnvironmentMainMemorySize"] == ["262144"]
    (card,) = ldap.search("(GLUE2AcceleratorEnvironmentModel=*MIG*)")
    assert [card[f"AcceleratorEnvironment{n}Accelerators"] for n in ("Physical", "Logical")] == [["1"], ["3"]]
    share, _ = ldap.search("(GLUE2ComputingShareMappingQueue=short)")
    assert share["ComputingShareFreeAcceleratorSlots"] == ["GPU:2", "MIC:0"]
    (policy,) = ldap.search(f"(GLUE2MappingPolicyShareForeignKey={share['ShareID'][0]})")
    assert policy["PolicyRule"] == ["VO:atlas"] and policy["dn"][0].endswith(share["dn"][0])
    (manager,) = ldap.search("(objectClass=GLUE2ComputingManager)")
    assert manager["ComputingManagerTotalPhysicalAccelerators"] == ["GPU:11", "MIC:1"]


def test_a_stock_schema_takes_the_same_facts_as_other_info(folder):
    description = described(cluster=CLUSTER)
    ldap = Directory(folder, "2.0", render(description, "2.0"))
    shares = ldap.search("(GLUE2EntityOtherInfo=FreeAcceleratorSlots=GPU:3)")
    assert [share["ComputingShareMappingQueue"] for share in shares] == [["gpu"]] * 2
    (nodes,) = ldap.search("(GLUE2EntityOtherInfo=Accelerator=*Model:a100)")
    assert nodes["EntityOtherInfo"] == [
        "Accelerator=Type:GPU,PhysicalAccelerators:4,LogicalAccelerators:4,Memory:40960,Model:a100"
    ]
    with pytest.raises(AssertionError, match="Accelerator"):
        Directory(folder, "2.0", render(description, "2.1"))


@pytest.mark.parametrize("schema", ["2.0", "2.1"])
def test_an_unreachable_target_differs_from_an_empty_one(folder, schema):
    ldap = Directory(folder, schema, render(described(far=GpuceError("timed out"), bare=[]), schema))
    (endpoint,) = ldap.search("(GLUE2EndpointHealthState=critical)")
    assert (endpoint["EntityName"], endpoint["EndpointHealthStateInfo"]) == (["far"], ["timed out"])
    assert len(ldap.search("(&(GLUE2EntityName=far)(GLUE2ComputingShareServingState=closed))")) == 2
    assert "GPU:" not in str(ldap.search("(GLUE2EntityName=far)"))
    assert "GPU:0" in str(ldap.search("(GLUE2EntityName=bare)"))


@pytest.mark.parametrize("schema", ["2.0", "2.1"])
def test_no_name_can_add_an_entry_or_spoil_one(folder, schema):
    def entries(text):
        site = SiteSettings(name="S", host=text)
        cards = node("n1", "free", queues=[text], model=text, vendor=text, node_memory_bytes=None)
        description = described(
            site, vos=(text, f"{text}2"), url=text, **{text: cards, "far": GpuceError(text)}
        )
        return Directory(folder, schema, render(description, schema)).search("(objectClass=*)")

    count = len(entries("plain"))
    for text in (
        "a\n\ndn: o=x,o=glue\nobjectClass: organization\no: x",
        "<a,b=c+d\\\r\0",
        ":\udc80",
        "é" * 400,
    ):
        assert len(found := entries(text)) == count
    assert ["é" * 400] in [entry.get("ComputingShareMappingQueue") for entry in found]


@pytest.mark.slow
def test_the_free_count_falls_while_a_job_runs(gpuce, standin, folder):
    gpuce.configure('[site]\nname = "EXAMPLE-SITE"\n[targets.far]\nkind = "slurm"\n' + BOTH % "far")
    no_slurm = {"env": {"PATH": str(folder)}}
    assert slots(gpuce.json("glue", **no_slurm)) == {"local": (8, 0)}
    standin.occupy(7)
    standin.set(6, retire_pending=1)
    gpuce("drain", 5)
    job = gpuce.submit("--gpus", 2, *gated())
    gpuce.reach(job, "running")

    printed = gpuce("glue", "--schema", "2.1", **no_slurm)
    assert "far is published as unreachable" in printed.stderr
    ldap = Directory(folder, "2.1", printed.stdout)
    (share,) = ldap.search("(GLUE2ComputingShareRunningJobs=1)")
    assert [share[f"ComputingShare{n}AcceleratorSlots"] for n in ("Free", "Used")] == [["GPU:3"], ["GPU:3"]]
    assert ldap.search("(GLUE2AcceleratorEnvironmentVendor=NVIDIA)")
    open_gate(gpuce)
    gpuce.finish(job)
    assert slots(gpuce.json("glue", "--on", "local")) == {"local": (5, 1)}
    assert "did you mean far?" in gpuce.refusal("glue", "--on", "farr")
    assert "not a site's name" in gpuce.refusal("glue", "--site", "a\nb")


def programs(folder, *names):
    (folder / "programs").mkdir()
    for name in names:
        (folder / "programs" / name).symlink_to(shutil.which(name))
    return folder / "programs"


def missing(ldap, target):
    return {
        name
        for kind, names in REQUIRED.items()
        for entry in ldap.search(f"(objectClass=GLUE2{kind})")
        for name in names.split()
        if f":{target}" in entry["dn"][0] and kind + name not in entry
    }


@pytest.mark.slow
def test_a_site_publishes_the_vos_url_targets_and_limits_that_it_serves(standin, folder):
    settings = (
        f'{ISSUER}[system.vos]\nphysics = ["bin"]\n[limits]\ntime = "3d"\n[limits.vos.dteam]\ngpus = 2\n'
    )
    no_slurm = {"PATH": str(programs(folder, "sh"))}
    with system.running(folder, settings + '[defaults]\ntime = "1h"\n', standin.environ | no_slurm) as site:
        bdii = site.user("sys")
        ldap = Directory(folder, "2.0", bdii("glue", "--site=S").stdout)
        assert {rule for one in ldap.search("(GLUE2PolicyRule=*)") for rule in one["PolicyRule"]} == {
            "VO:dteam"
        }
        (endpoint,) = ldap.search("(GLUE2EndpointURL=https://ce.example.org:8443)")
        assert (endpoint["EntityName"], missing(ldap, "local")) == (["local"], set())
        (share,) = ldap.search("(objectClass=GLUE2ComputingShare)")
        names = "DefaultWallTime", "MaxWallTime", "MaxSlotsPerJob", "FreeSlots"
        assert [share[f"ComputingShare{name}"] for name in names] == [["3600"], ["259200"], ["2"], ["8"]]

        site.root.configure(f'{settings}[targets.far]\nkind = "slurm"\n')
        endpoints = bdii.json("glue", "--site=S")["ComputingEndpoint"]
        assert [one["Name"] for one in endpoints] == ["far"]


@pytest.mark.parametrize("setting", ['vos = ["atlas"]', 'endpoint_url = "https://ce"'])
def test_a_setting_that_repeated_another_says_what_takes_its_place(accounts, setting):
    accounts.settings.write_text(f"[site]\n{setting}\n")
    assert "[[serve.issuers]]" in accounts("glue", "--site=S", status=2).err


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        yield running


@pytest.mark.lab
def test_slurm_is_described_from_a_machine_without_gpus(slurm, make_driver, folder):
    gpuce = make_driver({"GPUCE_SYSFS": str(folder / "sys")}, slurm.user)
    gpuce.configure('[site]\nname = "S"\n[targets.slurm]\npoll_interval = "1s"\n' + BOTH % "slurm")
    slurm.admin("scontrol", "create", "PartitionName=short", "Nodes=n2", "MaxTime=2:00:00", "DefaultTime=30")
    job = gpuce.submit("--on", "slurm", "--queue", "short", "--gpus", 2, *gated())
    gpuce.reach(job, "running")
    assert slots(gpuce.json("glue")) == {"local": (0, 0), "slurm/gpu": (6, 2), "slurm/short": (2, 2)}
    slurm.admin("scontrol", "update", "NodeName=n1", "State=drain", "Reason=fans")
    ldap = Directory(folder, "2.0", gpuce("glue").stdout)
    assert len(ldap.search("(GLUE2EntityOtherInfo=FreeAcceleratorSlots=GPU:2)")) == 2
    (share,) = ldap.search("(GLUE2ComputingShareRunningJobs=1)")
    assert share["ComputingShareMappingQueue"] == ["short"]
    assert [share[f"ComputingShare{name}WallTime"] for name in ("Default", "Max")] == [["1800"], ["7200"]]
    assert missing(ldap, "slurm") == {"VirtualMemorySize", "OSName", "OSVersion"}
    (manager,) = ldap.search("(GLUE2ManagerProductName=slurm)")
    assert manager["ManagerProductVersion"][0] in gpuce.execute("sinfo", "--version").stdout
    open_gate(gpuce)
    gpuce.finish(job)
