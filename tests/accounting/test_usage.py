import csv
import io
import os
import time
from html.parser import HTMLParser

import pytest

from gpuce.accounting.logs.format import held
from gpuce.home import Home
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store import snapshots
from gpuce.store.accounts.imported import add_records


def hours(accounts, by, *words):
    return {row[by]: row["gpu_hours"] for row in accounts.json("usage", "--by", by, *words)["rows"]}


def test_held_hours_are_used_wasted_or_unmeasured(accounts):
    accounts.own(accounts.run(1, hours=2, gpus=4, busy=0.25, kwh=3, vo="atlas"))
    accounts.imported(accounts.run(2, hours=3, user="bob", model="K20m", target="old"))
    report = accounts.json("usage")
    assert [list(row.values()) for row in report["rows"]] == [
        ["alice", 1, 8, 2, 6, 0, 0, 0.25, 3],
        ["bob", 1, 3, None, None, 0, 3, None, None],
    ]
    assert report["total"] == {
        "jobs": 2,
        "gpu_hours": 11,
        "used_gpu_hours": 2,
        "wasted_gpu_hours": 6,
        "idle_gpu_hours": 0,
        "unmeasured_gpu_hours": 3,
        "mean_utilization": 0.25,
        "energy_kwh": 3,
    }
    assert hours(accounts, "vo") == {"atlas": 8, None: 3}
    assert hours(accounts, "model") == {"A100": 8, "K20m": 3}
    assert hours(accounts, "target") == {"slurm": 8, "old": 3}
    for chosen in "--user=bob", "--gpu-model=k20m", "--on=old":
        assert hours(accounts, "user", chosen) == {"bob": 3}
    assert hours(accounts, "user", "--vo=atlas") == {"alice": 8}
    assert accounts("usage").out.splitlines() == [
        "USER   JOBS  GPU-HOURS  USED  WASTED  UNMEASURED  BUSY   KWH",
        "alice     1       8.00  2.00    6.00        0.00   25%  3.00",
        "bob       1       3.00     -       -        3.00     -     -",
        "total     2      11.00  2.00    6.00        3.00   25%  3.00",
    ]


def test_a_job_is_split_at_a_months_end_and_counted_where_it_ended(accounts):
    accounts.own(accounts.run(1, "2024-02-29T21:00Z", hours=4, gpus=2, busy=0.5, kwh=4))
    rows = accounts.json("usage", "--by=month", "--timezone=UTC")["rows"]
    figures = [
        [row[key] for key in ("month", "jobs", "gpu_hours", "used_gpu_hours", "energy_kwh")] for row in rows
    ]
    assert figures == [["2024-02", 0, 6, 3, 3], ["2024-03", 1, 2, 1, 1]]
    assert hours(accounts, "month", "--timezone=Europe/Rome") == {"2024-02": 4, "2024-03": 4}
    assert hours(accounts, "month", "--timezone=Asia/Kathmandu") == {"2024-03": 8}
    assert hours(accounts, "user", "--timezone=UTC", "--until=2024-02-29") == {"alice": 6}
    assert hours(accounts, "user", "--timezone=UTC", "--month=2024-03") == {"alice": 2}
    assert hours(accounts, "user", "--since=2024-02-29T23:00+01:00", "--until=2024-02-29 22:30z") == {
        "alice": 1
    }
    assert hours(accounts, "user", "--since=30d") == {}


def test_a_long_run_is_found_behind_shorter_ones_and_before_an_empty_month(accounts):
    accounts.own(
        accounts.run(1, "2025-01-31T00:00Z", hours=24 * 30),
        *(accounts.run(n, f"2025-0{n}-10T00:00Z") for n in (2, 3, 5)),
        *(accounts.run(n, "2025-05-10T00:00Z", vo=vo) for n, vo in ((6, ""), (7, "atlas"))),
    )
    months = {"2025-01": 24, "2025-02": 28 * 24 + 1, "2025-03": 25, "2025-05": 3}
    assert hours(accounts, "month", "--timezone=UTC") == months


def test_runs_that_end_on_a_boundary_or_take_no_time_are_counted_once(accounts):
    accounts.own(
        accounts.run(1, "2025-01-31T23:00Z"), accounts.run(2, "2025-02-01T00:00Z", hours=0, user="bob")
    )
    parts = [accounts.json("usage", "--timezone=UTC", f"--month=2025-0{n}")["total"] for n in (1, 2)]
    assert [(part["jobs"], part["gpu_hours"]) for part in parts] == [(2, 1), (0, 0)]
    assert accounts.json("usage", "--by=day", "--timezone=UTC")["total"]["jobs"] == 2


@pytest.mark.parametrize("by_option", [True, False])
def test_a_day_on_which_the_clocks_change_has_its_true_length(accounts, by_option):
    accounts.own(accounts.run(1, "2025-03-01T00:00Z", hours=24 * 300))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC" if by_option else "Europe/Rome")
        time.tzset()
        days = hours(accounts, "day", *["--timezone=Europe/Rome"] * by_option)
    time.tzset()
    assert {day: n for day, n in list(days.items())[1:-1] if n != 24} == {"2025-03-30": 23, "2025-10-26": 25}
    assert sum(days.values()) == 24 * 300


def test_a_job_that_gpuce_ran_is_counted_once_whichever_record_came_first(accounts):
    two_models = HeldDevices("a100", 1), HeldDevices("k20m", 1)
    accounts.imported(accounts.run(7, "2025-01-15T09:59:58Z", hours=1.01, holdings=two_models))
    accounts.own(accounts.run(7, gpus=2, busy=1), accounts.run(8, busy=1, system="maui"))
    accounts.imported(accounts.run(8, system="torque"))
    assert hours(accounts, "model") == {"A100": 3}
    # The same number in another system, or after the ids have wrapped, is another job.
    accounts.imported(accounts.run(7, system="lsf"), accounts.run(7, "2025-06-01T00:00Z"))
    assert accounts.json("usage")["total"]["jobs"] == 4


@pytest.mark.parametrize("ahead", [0, 3600, -8 * 3600, 20700])
def test_a_job_that_gpuce_ran_is_counted_once_in_whichever_zone_its_log_was_read(accounts, ahead):
    def logged(run, shift):
        times = {"started_at": run.started_at - 3 + shift, "ended_at": run.ended_at + 5 + shift}
        return run._replace(**times, utc_offset=0)

    own = accounts.run(7, hours=0.25)
    accounts.own(own)
    accounts.imported(logged(own, ahead))
    assert accounts.json("usage")["total"]["jobs"] == 1
    # Its other runs, after Slurm requeued it: of another length, and as long but at no zone's distance.
    accounts.imported(logged(accounts.run(7, hours=0.5), 7200), logged(own, 4 * 3600 + 400))
    assert accounts.json("usage")["total"]["jobs"] == 3


def test_a_run_whole_hours_after_gpuces_own_counts_if_the_zone_is_not_in_doubt(accounts):
    accounts.own(accounts.run(7), accounts.run(8))
    accounts.imported(accounts.run(7, "2025-01-15T15:00Z"))
    accounts.imported(accounts.run(8, utc_offset=0), accounts.run(8, "2025-01-15T15:00Z", utc_offset=0))
    assert accounts.json("usage")["total"]["jobs"] == 4


def test_every_host_is_covered_and_another_hosts_files_are_not_touched(accounts, monkeypatch):
    accounts.own(accounts.run(1))
    accounts.own(
        accounts.run(2, hours=4, system="local", target="local"), instance=os.uname().nodename + "+99"
    )
    other = accounts.own(accounts.run(3, hours=2), instance="elsewhere")
    before = {path: path.stat().st_mtime_ns for path in other.iterdir()}
    assert hours(accounts, "target") == {"slurm": 3, "allocation": 4}
    assert before == {path: path.stat().st_mtime_ns for path in other.iterdir()}

    copy = snapshots.shutil.copyfile

    def copy_during_a_checkpoint(*paths):
        accounts.own(accounts.run(4), instance="elsewhere")
        accounts.stores[other].execute("PRAGMA wal_checkpoint(TRUNCATE)")
        os.utime(other / "store.db", ns=(0, time.time_ns()))
        copy(*paths)

    monkeypatch.setattr(snapshots.shutil, "copyfile", copy_during_a_checkpoint)
    assert "the jobs of elsewhere are left out" in accounts("usage").err
    assert (
        "nothing was published"
        in accounts("apel", "--site=S", "--out", accounts.folder / "out", status=1).err
    )
    assert not list((accounts.folder / "out").glob("*"))


@pytest.mark.parametrize(
    ("daemon", "outer"),
    [("99", "99"), ("99-head", "99.head"), ("99-4", "99[4]"), ("-spool-n1-active-jobs-99-1", "99")],
)
@pytest.mark.parametrize("source", ["own", "imported"])
def test_hours_inside_a_batch_job_are_counted_once(accounts, daemon, outer, source):
    inner = accounts.run(1, hours=2, system="local", target="local")
    accounts.own(inner, instance=f"{os.uname().nodename}+{daemon}")
    record = getattr(accounts, source)
    record(accounts.run(990), accounts.run(outer, start="2024-01-15T10:00Z"))
    assert hours(accounts, "target") == {"slurm": 2, "allocation": 2}
    record(accounts.run(outer, hours=3))
    assert hours(accounts, "target") == {"slurm": 5}


@pytest.mark.parametrize(
    ("daemon", "task", "sibling"),
    [
        ("99-4--head", "99[4].head", "99[40].head"),
        ("99-4", "99[4]", "99[5]"),
        ("-spool-n1-active-jobs-99-1", "99.1", "99.2"),
    ],
)
def test_a_task_stands_only_for_what_ran_inside_it(accounts, daemon, task, sibling):
    inner = accounts.run(1, hours=2, system="local", target="local")
    accounts.own(inner, instance=f"{os.uname().nodename}+{daemon}")
    accounts.imported(accounts.run(sibling))
    assert hours(accounts, "target") == {"slurm": 1, "allocation": 2}
    accounts.imported(accounts.run(task, hours=3))
    assert hours(accounts, "target") == {"slurm": 4}


def test_a_daemon_that_noted_only_its_array_is_still_counted_once(accounts):
    inner = accounts.run(1, system="local", target="local")
    (accounts.own(inner, instance=f"{os.uname().nodename}+31") / "outer-job").symlink_to("28")
    accounts.imported(accounts.run("28_1", hours=3))
    assert hours(accounts, "target") == {"slurm": 3}


TASK = {"SLURM_ARRAY_JOB_ID": "28", "SLURM_ARRAY_TASK_ID": "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "outer", "sibling"),
    [
        ({**TASK, "SLURM_JOB_ID": "31"}, "28_1", "28_0"),
        # The last task to start keeps the array's number, and `JobIDRaw` shows only such numbers.
        ({**TASK, "SLURM_JOB_ID": "28"}, "28_1", "28_0"),
        ({**TASK, "SLURM_JOB_ID": "31"}, "31", "28"),
        ({"_CONDOR_JOB_AD": ".job.ad"}, "28.1", "28.0"),
    ],
)
def test_so_does_a_slurm_task_or_an_htcondor_job(gpuce, inside, outer, sibling):
    ad = gpuce.write(".job.ad", "AutoClusterId = 3\nClusterId = 28\nProcId = 1\n")
    inside = {name: str(ad) if value == ad.name else value for name, value in inside.items()}
    began = int(time.time())
    try:
        gpuce("run", "--", "true", env=inside)
    finally:
        gpuce("daemon", "stop", env=inside)

    def targets():
        return [row["target"] for row in gpuce.json("usage", "--by", "target")["rows"]]

    def record(job):
        run = RunUsage("any", job, "batch", "root", began, time.time(), holdings=held(1))
        add_records(Home(gpuce.environ), [run])

    assert targets() == ["allocation"]
    record(sibling)
    assert sorted(targets()) == ["allocation", "batch"]
    record(outer)
    assert targets() == ["batch"]


def test_a_batch_job_that_was_submitted_from_inside_another_is_accounted_for(accounts):
    inner = accounts.run(1, system="local", target="local")
    accounts.own(inner, accounts.run(100), instance=f"{os.uname().nodename}+99")
    accounts.imported(accounts.run(99, hours=3), accounts.run(100))
    assert hours(accounts, "target") == {"slurm": 4}
    accounts("apel", "--site=S", "--records=jobs", "--out", out := accounts.folder / "out")
    lines = [line for path in out.glob("*/*") for line in path.read_text().splitlines()]
    assert sorted(line for line in lines if "LocalJobId" in line) == ["LocalJobId: 100", "LocalJobId: 99"]


def test_a_damaged_store_is_named(accounts):
    store = accounts.folder / "state/hosts/elsewhere/store.db"
    store.parent.mkdir(parents=True)
    store.write_text("x" * 4096)
    assert f"{store} is damaged" in accounts("usage", status=1).err


def test_a_report_of_nothing_creates_nothing(accounts):
    assert "no usage" in accounts("usage").out
    assert accounts.json("usage")["total"]["gpu_hours"] == 0
    assert "No job ran" in accounts("usage", "--html").out
    assert not (accounts.folder / "state").exists()


def test_users_text_is_no_formula_in_a_spreadsheet(accounts):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", 'a,"=1"\n=2', "x;=1"]
    accounts.own(*(accounts.run(n, hours=9 - n, vo=name) for n, name in enumerate(names)))
    header, *rows = csv.reader(io.StringIO(accounts("usage", "--by=vo", "--csv").out))
    assert header[:3] == ["vo", "jobs", "gpu_hours"] and rows[0][1:4] == ["1", "9.000000", ""]
    expected = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "\\t=1", 'a,"=1"\\n=2', "x;'=1"]
    assert [row[0] for row in rows] == expected


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_and_users_text_is_no_markup(accounts):
    odd = '"><script src=x></script>$body &amp; é'
    accounts.own(accounts.run(1, busy=0.75, hours=4, user=odd, vo=odd, model=odd, target=odd))
    accounts.own(accounts.run(2, "2025-01-17T10:00Z", hours=2, vo=odd))
    accounts("usage", "--timezone=UTC", "--vo", odd, "--html", accounts.folder / "page.html")
    page = Page((accounts.folder / "page.html").read_text(encoding="utf-8"))
    assert page.texts.count(odd) == 4
    assert not page.tags & {"script", "link", "img"}
    assert not {name for name, _ in page.attributes} & {"src", "href"}
    tips = [value for name, value in page.attributes if name == "title"]
    assert tips[:2] == ["2025-01-15: 3.00 used, 1.00 wasted, 0.00 unmeasured", "2025-01-16: nothing"]
    heights = [value for name, value in page.attributes if name == "style" and "height" in value]
    assert heights == ["height:60.00%", "height:20.00%", "height:40.00%"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--by", "users"], "did you mean user"),
        (["--by", "month,day"], "not both"),
        (["--since", "yesterday"], "is not a time"),
        (["--since", "2025-02-30"], "is not a time"),
        (["--since", "2025-02-00"], "is not a time"),
        (["--until", "9999-12-31"], "is not a time"),
        (["--month", "2025-13"], "is not a"),
        (["--month", "2025-01-01"], "is not a month"),
        (["--month", "2025-01", "--since", "3d"], "not both"),
        (["--since", "2025-02", "--until", "2025-01"], "is empty"),
        (["--timezone", "../x"], "is no zone"),
        (["--timezone", ""], "is no zone"),
        (["--csv", "--json"], "not allowed"),
    ],
)
def test_a_wrong_call_is_refused(accounts, words, complaint):
    assert complaint in accounts("usage", *words, status=2).err
