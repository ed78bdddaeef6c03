"""From stand-in readings to the receipt, the report and APEL, with the real command."""

import json

import pytest

from tests.support import lab
from tests.support.apel import parse, send
from tests.support.blah import BlahClient
from tests.support.metered import ANY_LOAD, OFTEN, let_go, measured, showing, waiting


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.lab)])
def target(request):
    if request.param == "local":
        yield "local", ()
    else:
        with lab.running("slurm") as slurm:
            yield "slurm", slurm.user


def test_known_readings_appear_once_in_the_receipt_the_report_and_apel(target, make_driver, standin):
    kind, prefix = target
    name = "local" if kind == "local" else "cluster"
    gpuce = make_driver(standin.environ, prefix)
    settings = OFTEN + ANY_LOAD
    if kind == "slurm":
        settings += (
            f'[targets.cluster]\nkind = "slurm"\npoll_interval = "1s"\npython = "{lab.oldest_python()}"\n'
        )
    gpuce.configure(settings)
    for index in range(8):
        standin.set(index, util=75)
    job = gpuce.submit("--on", name, *waiting())
    card = showing(gpuce, job, measured(1), "a second of readings")["gpus"][0]["index"]
    standin.set(card, mem_used=2048, energy_mj=1_000_000 + 36_000_000)
    showing(
        gpuce,
        job,
        lambda shown: shown["usage"]["energy_joules"] and shown["usage"]["peak_memory_bytes"],
        "more",
    )
    shown = let_go(gpuce, job)
    usage = shown["usage"]
    assert (usage["mean_utilization"], usage["peak_memory_bytes"], usage["energy_joules"]) == (
        0.75,
        2 << 30,
        36000,
    )

    gpuce("purge", job)
    (row,) = gpuce.json("usage", "--by", "target,model")["rows"]
    assert (row["target"], row["model"], row["jobs"]) == (name, "NVIDIA A100-SXM4-40GB", 1)
    assert (row["mean_utilization"], row["energy_kwh"]) == (0.75, 0.01)
    assert row["gpu_hours"] * 3600 == pytest.approx(usage["gpu_seconds"], abs=0.01)

    for _ in range(2):
        gpuce("apel", "--site", "EXAMPLE-SITE", "--records", "jobs,accelerators", "--out", "out")
    ((_, (record,)),) = map(parse, send(gpuce.folder / "out"))
    assert record["LocalJobId"] == (shown["native_id"] or str(job))
    assert record["InfrastructureDescription"] == f"APEL-GPUCE-{kind.upper()}"
    assert int(record["WallDuration"]) == pytest.approx(usage["gpu_seconds"], abs=0.51)
    (message,) = map(json.loads, send(gpuce.folder / "out/accelerators"))
    assert {one["AssociatedRecord"] for one in message["UsageRecords"]} == {record["LocalJobId"]}


@pytest.mark.slow
def test_pretend_jobs_are_reported_apart_and_never_published(make_driver):
    gpuce = make_driver({"GPUCE_PRETEND": "2"})
    gpuce("run", "--", "true")
    report = gpuce.json("usage", "--by", "model")
    assert report["pretend"] and [row["model"] for row in report["rows"]] == ["Pretend GPU"]
    real = {"GPUCE_PRETEND": "0"}
    assert gpuce.json("usage", env=real)["rows"] == []
    assert gpuce.json("apel", "--site", "S", "--out", "out", env=real)["messages"] == 0


def test_the_subject_and_vo_are_carried_from_jdl_and_blah(gpuce):
    gpuce.write("job.jdl", '[Executable = "/bin/true"; VirtualOrganisation = "biomed"]')
    gpuce.submit("job.jdl")
    with BlahClient(gpuce.start("blahp")) as blah:
        blah.submit(
            'Cmd = "/bin/true"; x509UserProxySubject = "/CN=Test User"; VirtualOrganisation = "dteam"'
        )
    gpuce("wait", 1, 2)
    gpuce("apel", "--site", "S", "--out", "out")
    ((_, records),) = map(parse, send(gpuce.folder / "out"))
    identities = {record["VO"]: record.get("GlobalUserName") for record in records}
    assert identities == {"biomed": None, "dteam": "/CN=Test User"}
