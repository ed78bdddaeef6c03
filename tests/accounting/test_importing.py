"""Every format of log, from recordings of the real systems and from other sites' published lines."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from datetime import datetime

import pytest
from hypothesis import given

from gpuce.accounting.apel.records import accelerator_records, job_record
from gpuce.accounting.logs.format import LONGEST_RECORD, ImportOptions
from gpuce.accounting.logs.importer import Importer
from gpuce.accounting.periods import parse_zone
from gpuce.settings.site import SiteSettings
from tests.support import fuzz, needs
from tests.support.logs import RECORDED, SAMPLES

# For each recording: its format, its GPU jobs, and the GPU-seconds that they held.
RECORDINGS = {
    "sacct.txt": ("sacct", 18, 88),
    "sacct-all.txt": ("sacct", 11, 0),
    "sacct.json": ("sacct-json", 1, 16),
    "jobcomp.txt": ("jobcomp", 19, 104),
    "openpbs.txt": ("pbs", 4, 56),
    "torque.txt": ("pbs", 14, 121),
    "gridengine.txt": ("gridengine", 8, 32),
    "condor_history.json": ("htcondor-json", 1, 0),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recorded_log_is_recognised_and_imported_once(accounts, name):
    kind, jobs, seconds = RECORDINGS[name]
    first = accounts.json("usage", "import", RECORDED / name)
    assert (first["files"][0]["format"], first["new"], first["damaged"]) == (kind, jobs, 0)
    total = accounts.json("usage")["total"]
    assert (total["jobs"], total["gpu_hours"] * 3600) == (jobs, pytest.approx(seconds, abs=0.01))
    again = accounts.json("usage", "import", RECORDED / name)
    assert (again["new"], again["known"], again["corrected"]) == (0, jobs, 0)
    assert accounts.json("usage")["total"] == total


def test_slurms_three_formats_agree_on_which_run_is_which(accounts, read):
    logs = [RECORDED / name for name in ("sacct.json", "sacct.txt", "jobcomp.txt")]
    counts = accounts.json("usage", "import", "--timezone", "UTC", *logs)
    assert (counts["new"], counts["known"]) == (19, 19)
    held = read(logs[1]).held
    assert (held["6"], held["28_0"]) == ({"a100": 2, "k20m": 4}, {"k20m": 1})
    assert read(logs[2]).held["6"] == {None: 6}


@pytest.mark.parametrize(
    ("path", "held", "others"),
    [
        ("gridengine/uge-accounting.log", {"4437956": ("gpuowner", 1, 12837.318)}, 1),
        ("gridengine/ocs90-accounting.jsonl", {}, 1),
        ("openpbs/accounting-E.xdmod.log", {"3073070.[hostname_1]": ("[user_1]", 4, 36072)}, 1),
        ("torque/accounting-E.xdmod.log", {"7904": ("user2", 1, 8407)}, 2),
        ("lsf/lsb.acct.10.log", {}, 3),
        ("lsf/lsb.acct.9.11.log", {}, 1),
    ],
)
def test_other_sites_logs(read, path, held, others):
    log = read(needs.public(path))
    assert held == {
        run.native_id: (run.user, run.holdings[0].devices, round(run.ended_at - run.started_at, 3))
        for run in log.runs
    }
    assert (log.importer.skipped, log.importer.damaged) == ({"without_gpus": others}, 0)


@pytest.mark.parametrize(
    ("amount", "per", "gpus"),
    [
        ("mem=4:ngpus_physical=2.00/host", None, 16),
        ("ngpus_physical=0.25/task", None, 32),
        ("ngpus_excl_p=1.00", None, 8),
        ("ngpus_excl_p=1.00", "slot", 128),
    ],
)
def test_lsf_counts_by_host_or_by_task(read, amount, per, gpus):
    """No real record has a GPU, so one with 128 tasks on 8 hosts is given some."""
    line = needs.public("lsf/lsb.acct.9.11.log").read_text().replace("order[nidx]", f"rusage[{amount}]")
    (run,) = read(line, gpus_per=per).runs
    assert (run.native_id, run.user, run.queue, run.holdings[0].devices) == (
        "404717",
        "anonuser",
        "regular",
        gpus,
    )
    assert (run.ended_at - run.started_at, round(run.cpu_seconds)) == (40368, 5794523)
    assert (run.cpus, run.nodes, run.host_memory_bytes) == (128, 8, 10725376 << 10)


def test_grid_engine_says_when_a_count_might_be_for_each_slot(read):
    by_job, by_slot = (read(RECORDED / "gridengine.txt", gpus_per=per) for per in (None, "slot"))
    assert (by_job.held["9"], by_slot.held["9"]) == ({None: 1}, {None: 2})
    assert "--gpus-per slot" in by_job.said[0] and not by_slot.said
    assert (by_job.held["1"], by_job.held["16.2"]) == ({"a100": 2}, {None: 1})


@pytest.mark.parametrize(
    ("kind", "old", "new", "options", "held"),
    [
        ("torque", "nodes=1:ppn=2:gpus=2", "nodes=2:ppn=2:gpus=2+node07:gpus=1", {}, {None: 5}),
        ("torque", " session", " exec_gpus=n1-gpu/0+n1-gpu/1+n2-gpu/0 session", {}, {None: 3}),
        ("openpbs", " session", ' account="x Resource_List.ngpus=9" session', {}, {"k80": 2}),
        ("openpbs", "ngpus", "cards", {"resource": "cards"}, {"k80": 2}),
        ("gridengine", "gpu=2", "h_rt=1:00:00,cuda=2", {"resource": "cuda"}, {"a100": 2}),
        ("sacct", "gres/gpu=2", "gres/gpu=3,gres/gpumem=4G,gres/gpuutil=80", {}, {"a100": 2, None: 1}),
        ("jobcomp", "Name=job.sh", "Name=x NodeCnt=0 ReservationName= Tres=gres/gpu=9", {}, {"a100": 2}),
        (
            "jobcomp",
            "Tres=cpu=1,mem=100M,node=1,billing=1,gres/gpu=2,gres/gpu:a100=2",
            "Gres=gpu:k80:2",
            {},
            {"k80": 2},
        ),
        ("htcondor", "GPUsProvisioned = 1", "GpusProvisioned = 3", {}, {None: 3}),
    ],
)
def test_ways_of_asking_for_gpus(read, kind, old, new, options, held):
    text = SAMPLES[kind].text([7])
    assert old in text
    assert list(read(text.replace(old, new), **options).held.values()) == [held]


@pytest.mark.parametrize("field", ["Name=job", "WorkDir=/"])
def test_a_line_break_in_a_name_or_a_folder_of_slurms_completion_file(read, field):
    text = SAMPLES["jobcomp"].text([1, 2])
    assert field in text
    log = read("# a note\n" + text.replace(field, field + "\n\n# a\nb"))
    assert (log.runs, log.said) == (read(text).runs, [])


def test_a_bar_in_a_jobs_name_moves_no_column(read):
    log = read("JobID|JobName|Start|End|AllocTRES\n7|a|1|2|gres/gpu=9|1798177600|1798177660|gres/gpu=1\n")
    assert log.held == {"7": {None: 1}} and "surplus" in log.said[0]


@pytest.mark.parametrize("resource", ["accel", "gres/accel"])
def test_a_slurm_resource_may_be_named_as_sacct_shows_it(read, resource):
    log = "JobID|Start|End|AllocTRES\n7|1798177600|1798177660|gres/accel:t4=2,gres/accel=2\n"
    assert read(log, resource=resource).held == {"7": {"t4": 2}}


def test_a_line_before_saccts_header_is_reported_as_that(read):
    log = read("Welcome\nJobID|Start|End|AllocTRES\n7|1798177600|1798177660|gres/gpu=1\n")
    assert log.held == {"7": {None: 1}}
    assert log.said[0].endswith(":1: left out: it comes before sacct's header")


def test_htcondor_counts_every_run_and_carries_the_vo(read):
    ad = SAMPLES["htcondor"].text([7]).replace("\nRemoteWallClockTime = 0.0", "\nRemoteWallClockTime = 90.0")
    (run,) = read('x509UserProxyVOName = "atlas"\n' + ad).runs
    assert (run.native_id, run.vo, run.ended_at - run.started_at) == ("7.0", "atlas", 90)
    assert not read(ad.replace("JobUniverse = 5", "JobUniverse = 9")).runs


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_log_reads_the_same_however_it_was_saved(read, kind):
    text = SAMPLES[kind].text([1, 2, 3])
    clean, data = read(text), text.encode()
    assert len(clean.held) == 3
    for form in [
        *(gzip.compress(data[:99]) + gzip.compress(data[99:]), bz2.compress(data), lzma.compress(data)),
        *(
            text.replace("\n", "\r\n").encode("utf-8-sig"),
            text.encode("utf-16"),
            text.replace("\n", "\r"),
            text.rstrip(),
            f"\n{text}\n\n",
        ),
    ]:
        log = read(form)
        assert (log.runs, log.said) == (clean.runs, [])


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "job.sh") for kind in ("jobcomp", "gridengine")),
        ("sacct-json", "batch"),
        *((kind, "jobname=") for kind in ("torque", "openpbs")),
        *((kind, "job.sh") for kind in ("htcondor", "htcondor-json", "htcondor-jsonl")),
        ("lsf", "train"),
    ],
)
def test_a_stray_byte_in_a_jobs_text_loses_no_record(read, kind, name):
    text = SAMPLES[kind].text([1, 2, 3])
    assert name in text
    forms = [
        text.replace(name, name + "\udce9"),
        text.replace(name, name + "\ud800").encode("utf-16", "surrogatepass"),
        *([] if "json" in kind or kind == "lsf" else [text.replace(name, name + "\rx")]),
    ]
    for form in forms:
        log = read(form)
        assert (log.runs, log.said) == (read(text).runs, [])


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_damaged_record_is_named_and_the_rest_imported(read, kind):
    sample = SAMPLES[kind]
    before, record = sample.text([1]).removesuffix(sample.tail) + sample.between, sample.record(2)
    middle = len(record) // 2
    broken = record[:middle] + ("\n?\n" + record[middle:] if record.count("\n") > 1 else "\n")
    log = read(before + broken + sample.between + sample.record(3) + sample.tail)
    assert log.runs == read(sample.text([1, 3])).runs
    (said,) = log.said
    first = before.count("\n") + 1
    assert int(said.split(":")[1]) in range(first, first + broken.count("\n"))


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_log_that_is_cut_anywhere_gives_no_wrong_job(read, kind):
    sample = SAMPLES[kind]
    text = sample.text([1, 2])
    whole, start = read(text).runs, text.rindex(sample.record(2))
    for end in range(start + 9, len(text), len(text) // 300 + 1):
        log = read(text[:end])
        assert log.runs == whole or (log.runs == whole[:1] and log.said), text[end - 60 : end]


@pytest.mark.parametrize("kind", ["sacct", "jobcomp", "torque", "openpbs", "gridengine", "lsf"])
def test_a_cut_line_is_not_completed_by_the_next(read, kind):
    sample = SAMPLES[kind]
    whole = read(sample.text([1, 2, 3])).runs
    for end in range(30, len(sample.record(2)) - 1, 7):
        log = read(sample.text([1]) + sample.record(2)[:end] + sample.record(3))
        assert log.said and log.runs == whole[:1], sample.record(2)[:end]


def test_a_cut_archive_zeros_and_an_endless_line(read):
    sample = SAMPLES["openpbs"]
    packed = gzip.compress(sample.text(range(2000)).encode())
    log = read(packed[: len(packed) // 2])
    assert 500 < len(log.runs) < 2000 and "only its start could be read" in log.said[-1]
    log = read(sample.text([1]) + "x" * (LONGEST_RECORD + 5) + "\n" + "\0" * 99 + sample.record(2))
    assert len(log.runs) == 2 and ":2: " in log.said[0] and ":3: " in log.said[1]


@pytest.mark.parametrize("kind", ["htcondor-jsonl", "sacct-json", "htcondor"])
def test_memory_does_not_grow_with_the_log(tmp_path, kind):
    peaks = []
    for megabytes in 1, 3:
        count = (megabytes << 20) // len(SAMPLES[kind].record(1))
        (tmp_path / "log").write_text(SAMPLES[kind].text(range(count)))
        tracemalloc.start()
        assert sum(1 for _ in Importer(ImportOptions(), pytest.fail).read(str(tmp_path / "log"))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (1 << 20)


@pytest.mark.parametrize(
    ("start", "end", "elapsed", "in_utc"),
    [
        ("2026-03-29T01:30:00", "2026-03-29T03:30:00", 3600, "2026-03-29T00:30Z"),
        ("2026-10-25T02:50:00", "2026-10-25T02:10:00", 1200, "2026-10-25T00:50Z"),
        ("2026-10-25T01:30:00", "2026-10-25T02:30:00", 7200, "2026-10-24T23:30Z"),
        ("2026-10-25T02:30:00", "2026-10-25T03:30:00", 3600, "2026-10-25T01:30Z"),
    ],
)
def test_a_change_of_clocks(read, start, end, elapsed, in_utc):
    text = f"JobID|Start|End|ElapsedRaw|AllocTRES\n1|{start}|{end}|{elapsed}|gres/gpu=1\n"
    (run,) = read(text, zone=parse_zone("Europe/Rome")).runs
    assert (run.started_at, run.ended_at - run.started_at) == (
        datetime.fromisoformat(in_utc).timestamp(),
        elapsed,
    )


def test_a_job_over_a_months_end_is_split_in_the_zone_of_the_report(accounts):
    log = accounts.folder / "log"
    log.write_text("JobID|Start|End|AllocTRES\n1|2026-01-31T23:00:00|2026-02-01T03:00:00|gres/gpu=1\n")
    accounts("usage", "import", log, "--timezone", "Europe/Rome", "--on", "cluster")
    rows = accounts.json("usage", "--by", "month", "--timezone", "UTC", "--on", "cluster")["rows"]
    assert [(row["month"], row["gpu_hours"]) for row in rows] == [("2026-01", 2), ("2026-02", 2)]


def test_a_folder_of_rotated_logs_and_what_is_refused(accounts):
    logs, sample = accounts.folder / "logs", SAMPLES["torque"]
    logs.mkdir()
    (logs / "20261224.gz").write_bytes(gzip.compress(sample.text([1, 2]).encode()))
    (logs / "20261225").write_text(sample.text([2, 3]) + "12/25/20")
    (logs / "20261226").touch()
    assert accounts("usage", "import", "--dry-run", logs, status=1).out.startswith("found 4 GPU jobs")
    assert "no file" in accounts("usage", "import", logs, logs / "absent", status=2).err
    out, err = accounts("usage", "import", logs, status=1)
    assert out == "imported 3 GPU jobs; left out 1 imported before, 1 damaged\n"
    assert f"{logs}/20261225:3: " in err
    for text, remedy in [
        ("name,hours\n", "not a log"),
        ("JobID|State\n1|FAILED\n", "lacks the column End"),
        ("JobID      State \n------ ----- \n", "-P"),
    ]:
        (logs / "20261226").write_text(text)
        assert remedy in accounts("usage", "import", logs / "20261226", status=2).err


def test_a_folder_with_no_log_in_it_gets_a_warning(accounts):
    year = accounts.folder / "logs" / "2026"
    year.mkdir(parents=True)
    (year / "20261225").write_text(SAMPLES["torque"].text([1]))
    assert "has no files, and folders within it are not read" in accounts("usage", "import", year.parent).err
    assert not accounts("usage", "import", year).err


def test_numbers_that_a_program_wrote_again_in_htcondors_json(read):
    text = SAMPLES["htcondor-jsonl"].text([1])
    assert read(json.dumps(json.loads(text, parse_int=float))).runs == read(text).runs
    assert "its JobStatus is text" in read(json.dumps(json.loads(text, parse_int=str))).said[0]


def test_json_on_one_line(read):
    text = SAMPLES["sacct-json"].text([1, 2])
    assert read(json.dumps(json.loads(text))).runs == read(text).runs


@pytest.mark.slow
@fuzz.examples(100)
@given(text=fuzz.damaged(*(sample.text([1]) for sample in SAMPLES.values())))
def test_whatever_is_imported_from_a_damaged_log_can_be_published(read, text):
    for run in read(text).runs:
        assert job_record(run, SiteSettings())["WallDuration"] >= 0
        assert all(record["Count"] > 0 for record in accelerator_records(run, SiteSettings()))
