"""LSF's builders and parsers, on other projects' recordings where there are any."""

import json
import re
import time

import pytest

from gpuce.model.device import model_matches
from gpuce.settings.values import Size
from gpuce.targets.batch import BatchSettings, CommandFailed, Refused, Unreadable
from gpuce.targets.lsf import listings
from gpuce.targets.lsf.current import LSF, parse_cards
from gpuce.targets.lsf.legacy import LegacyLSF, LegacySettings
from tests.support import needs
from tests.support.schedulers.offline import answering, brief, directives, handover

CURRENT, LEGACY = LSF(BatchSettings()), LegacyLSF(LegacySettings())
GPUS = "HOST_NAME  GPU_ID  MODEL  MUSED  MRSV  NJOBS  RUN  SUSP  RSV\n"
HOSTS = {
    "lshosts": "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES\n"
    "a X86_64 Intel 60.0 8 23.5G - Yes (mg k20)\nb UNKNOWN UNKNOWN_ 1.0 - - - Yes ()\n",
    "bhosts -w": "HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV\n"
    "a closed_Full - 8 8 8 0 0 0\nb unavail - - 0 0 0 0 0\n",
}


def recorded(name):
    return needs.public(f"lsf/{name}").read_text()


def test_messages():
    submitted, killed, unknown, none = recorded("messages.txt").splitlines()
    assert CURRENT.parse_ids(f"A word from the site\n{submitted}\n", 2) == ["764254593[1]", "764254593[2]"]
    with pytest.raises(Unreadable):
        CURRENT.parse_ids(killed, 1)
    for scheduler in CURRENT, LEGACY:
        for reply in ("", unknown, 255), ("", none, 0), none:
            assert scheduler.status(answering({"bjobs": reply}), ["864220165"]) == {}
            assert scheduler.find(answering({"bjobs": reply}), "name", 1) is None
    CURRENT.control(answering({"bkill": (killed, "Job <7>: Job has already finished", 255)}), "cancel", ["7"])


@pytest.mark.parametrize("scheduler", [CURRENT, LEGACY])
def test_what_is_not_a_listing_is_never_an_empty_one(scheduler):
    for reply in (
        "Maintenance tonight\n",
        "{}",
        '{"RECORDS":[{"JOBID',
        '{"RECORDS":[{"ERROR":"Internal error"}]}',
    ):
        for ask in scheduler.status, scheduler.history:
            with pytest.raises(Unreadable):
                ask(answering({"b": reply}), ["1"])
    with pytest.raises(CommandFailed, match="down"):
        scheduler.status(answering({"bjobs": ("", "LSF is down. Please wait ...", 255)}), ["1"])
    with pytest.raises(Unreadable):
        scheduler.inventory(answering({"": "Maintenance tonight\n"}))


def test_json_with_an_unknown_id_among_known_ones():
    records = [
        {"JOBID": "1", "JOBINDEX": "0", "STAT": "PEND", "PEND_REASON": " Job slot limit reached;"},
        {"JOBID": "2", "ERROR": "Job <2> is not found"},
        {"JOBID": "3", "JOBINDEX": "4", "STAT": "EXIT", "EXIT_REASON": "TERM_MEMLIMIT: job killed"},
        {"JOBID": "5", "JOBINDEX": "", "STAT": "UNKWN"},
    ]
    statuses = CURRENT.status(
        answering({"bjobs": (json.dumps({"RECORDS": records}), "", 255)}), ["1", "2", "3[4]", "5"]
    )
    assert brief(statuses) == {"1": "waiting", "3[4]": "oom", "5": "unknown"}
    assert statuses["1"].reason == "Job slot limit reached"
    assert list(listings.jobs_from_json(recorded("bjobs-json.gpu_alloc.json"))) == [
        "1009248",
        "1009249",
        "1009250",
    ]


def test_the_recorded_words_for_states_and_endings():
    nine = [line.split("|")[1:4] for line in recorded("bjobs-o-delimited.lsf9.txt").splitlines()]
    statuses = [listings.status_of(stat, host, reason) for stat, reason, host in nine]
    assert [one.cause or one.state for one in statuses] == [
        "timeout",
        *["waiting"] * 2,
        *["running"] * 3,
        "ended",
    ]
    assert [one.node for one in statuses[:2]] == ["b681e480bd", None]


def test_tables_of_jobs_whose_names_hold_spaces():
    statuses = listings.jobs_from_table(recorded("bjobs-a-w-W.15col.txt") + recorded("bjobs-a-w-W.16col.txt"))
    assert [(job, status.state, status.node) for job, status in statuses.items()] == [
        ("542935", "running", "compute013"),
        ("542936", "running", "compute014"),
        ("542945", "ended", "compute013"),
        ("5861085", "running", "sx6036-1402"),
    ]
    rows = "7 me PEND q login      x.tag[2]", "7 me RUN q login 4*a:4*b x.tag[1]"
    tasks = "".join(f"{row} 03/31-14:46:42 default\n" for row in rows)
    assert {job: one.node for job, one in listings.jobs_from_table(tasks).items()} == {
        "7[2]": None,
        "7[1]": "a",
    }


def test_long_listings_wrapped_and_not():
    (status,) = CURRENT.history(answering({"bhist": recorded("bhist-l.done.txt")}), ["2226[1]"]).values()
    assert (status.reason, status.node) == ("DONE", "ip-11-21-111-198.ec2.internal")
    assert brief(listings.jobs_from_long(recorded("bacct-l-gpu.txt"))) == {"1": "cancelled", "3": "ended"}
    wrapped = f"Job <8>, User <me>\nMon: Exited by signal 9;\nMon: Completed <exit>; TERM_RUN\n{' ' * 21}LIMIT: late;\n"
    assert brief(listings.jobs_from_long(wrapped)) == {"8": "timeout"}


def test_cards_have_their_readings():
    allocations = (
        GPUS + "ip-11-21-111-198.ec2.internal 0 TeslaT4 431M 0M 0 0 0 0\n   1 TeslaT4 2G 0M 1 1 0 0\n"
    )
    ((read, unread),) = parse_cards(allocations, recorded("lsload-gpuload-w.txt")).values()
    assert (read.model, read.state, read.mode, read.temperature) == ("Tesla T4", "free", "default", 26)
    assert (read.memory_bytes, read.memory_used_bytes, read.utilization) == (15 << 30, 431 << 20, 0.05)
    assert (unread.index, unread.state, unread.utilization) == (1, "allocated", None)


@pytest.mark.parametrize(
    ("name", "wanted", "other"),
    [
        ("NVIDIAA100_SXM4_80GB", "a100", "a10"),
        ("NVIDIAH10080GBHBM3", "h100", "h10"),
        ("NVIDIAH100PCIe", "H100", "h200"),
        ("TeslaV100_PCIE_32GB", "v100", "p100"),
        ("NVIDIARTXA6000", "a6000", "a600"),
        ("NVIDIAL40S", "l40s", "l40"),
    ],
)
def test_a_model_is_found_in_lsfs_spelling(name, wanted, other):
    replies = {
        "bhosts -gpu": f"{GPUS}a 0 {name} 0M 0M 0 0 0 0",
        "lsload": "HOST_NAME gpuid gpu_mtotal\na 0 40G",
        "bhosts -s": "",
    }
    shell = answering(replies | HOSTS)
    assert not model_matches(other, CURRENT.inventory(shell)[0].cards[0].model)
    assert directives(CURRENT, shell, gpu_model=wanted, gpu_mem=16 << 30)[1].endswith(
        f'gmodel={name}:gmem=16G"'
    )
    assert directives(CURRENT, shell, gpu_mem=40 << 30)[1].endswith('gmem=38G"')


def test_cards_are_unknown_just_after_a_restart():
    sentence = "bhosts: Waiting for mbatchd to update host GPU information or the hosts do not have GPUs.\n"
    for reply in sentence, ("", sentence, 255):
        assert CURRENT.inventory(answering({"bhosts -gpu": reply, "bhosts -s": "", **HOSTS})) is None


def test_hosts_without_gpus():
    full, gone = CURRENT.inventory(answering({"bhosts -gpu": "", "bhosts -s": "", **HOSTS}))
    assert (full.cards, full.cpus, full.down) == ([], 8, None)
    assert (gone.cpus, gone.memory_bytes, gone.down) == (None, None, "its host is unavail")


def test_the_request_has_every_key():
    assert directives(CURRENT, gpus=2, gpu_mode="exclusive_process", time=61) == [
        "-n 1",
        '-gpu "num=2:mode=exclusive_process:mps=no:j_exclusive=yes"',
        '-R "span[hosts=1]"',
        "-W 0:02",
        "-rn",
        "-o /dev/null",
    ]
    assert "num=1:mode=shared:mps=no:j_exclusive=yes" in directives(CURRENT)[1]
    assert directives(CURRENT, gpus=0, mics=2, nodes=3, cpus=4, mem=8 << 30)[:2] == [
        "-n 12",
        '-R "rusage[mem=8GB/host:nmics=2/host] span[ptile=4]"',
    ]


@pytest.mark.parametrize("scheduler", [CURRENT, LEGACY])
def test_users_text_stays_out_of_the_script(scheduler):
    script = handover(scheduler, size=3, max_running=2, queue="$(a)", account="$(b)", constraint="$(c)")
    assert not re.search(r"\$\([abc]\)", script.text) and script.piped
    assert script.command[:7] == ["bsub", "-q", "$(a)", "-P", "$(b)", "-R", "select[$(c)]"]
    assert script.command[-2:] == ["-J", "job.tag[1-3]%2"]
    with pytest.raises(Refused, match="cannot be said"):
        handover(scheduler, gpu_model='a100"\n#BSUB -x')


def test_the_legacy_resource_is_the_mode():
    for mode, name in (None, "shared"), ("exclusive_process", "excl_p"), ("exclusive_thread", "excl_t"):
        assert directives(LEGACY, gpus=2, gpu_mode=mode)[1] == f'-R "rusage[ngpus_{name}=2] span[hosts=1]"'
    site = LegacySettings(mode_resources={"default": "gpu"}, memory_unit=Size(1 << 30), reserve_per_slot=True)
    request = directives(LegacyLSF(site), gpus=2, mics=3, cpus=3, mem=30 << 30, gpu_model="k20")[1]
    assert request == '-R "select[k20] rusage[gpu=0.6666:nmics=1:mem=10] span[hosts=1]"'
    with pytest.raises(ValueError, match="exclusive_process"):
        LegacySettings(mode_resources={"shared": "gpu"})


def test_legacy_cards_are_counted_from_resources():
    table = (
        "RESOURCE      TOTAL  RESERVED  LOCATION\nngpus         2.0    0.0       a\n"
        "ngpus_shared  19.0   1.0       a\nnmics         1.0    0.0       b\n                               a\n"
        "unread        -      0.0       a\n"
    )
    first, second = LEGACY.inventory(answering({"bhosts -s": table, **HOSTS}))
    assert [(card.kind, card.model, card.state) for card in first.cards] == [
        ("gpu", "k20", "allocated"),
        ("gpu", "k20", "free"),
        ("mic", None, "free"),
    ]
    assert [card.kind for card in second.cards] == ["mic"]


def clocks(status):
    return [
        at and time.strftime("%m/%d %H:%M:%S", time.localtime(at))
        for at in (status.started_at, status.ended_at)
    ]


def test_the_recorded_times_counts_and_labels():
    rows = listings.jobs_from_table(recorded("bjobs-a-w-W.15col.txt") + recorded("bjobs-a-w-W.16col.txt"))
    assert clocks(rows["542945"]) == ["03/31 19:24:59", "03/31 19:25:29"]
    assert clocks(rows["5861085"]) == ["06/15 16:48:56", None]
    assert rows["5861085"].cpus == 1 and rows["5861085"].label.endswith("u256-1")
    (done,) = listings.jobs_from_long(recorded("bhist-l.done.txt")).values()
    assert clocks(done) == ["12/02 21:39:12", "12/02 21:39:17"] and done.label == "myArray[1] $HOME"
    unstarted, ran = CURRENT.history(answering({"bhist": recorded("bacct-l-gpu.txt")}), ["1", "3"]).values()
    assert (clocks(unstarted), unstarted.gpus) == ([None, None], None)
    assert (ran.ended_at - ran.started_at, ran.gpus, ran.cpus, ran.exit_code) == (35, 4, 4, 0)
    allocations = listings.jobs_from_json(recorded("bjobs-json.gpu_alloc.json"))
    assert [status.gpus for status in allocations.values()] == [2, 4, 2]


def test_a_time_with_no_year_is_the_latest_that_has_passed(monkeypatch):
    new_year = time.mktime((2031, 1, 1, 0, 0, 0, 0, 0, -1))
    monkeypatch.setattr(time, "time", lambda: new_year + 60)
    row = "7 me DONE q login 2*a:b x.tag {0} default 000:00:00.00 2 32 - {0} {1}"
    for times in ("12/31-23:59:50", "01/01-00:00:05"), ("2030/12/31-23:59:50", "2031/01/01-00:00:05"):
        (status,) = listings.jobs_from_table(row.format(*times)).values()
        assert (status.started_at, status.ended_at, status.cpus) == (new_year - 10, new_year + 5, 3)


def test_the_json_has_the_exit_code_and_the_label():
    record = {"JOBID": "1", "STAT": "EXIT", "EXIT_CODE": "3", "JOB_NAME": "renamed", "SUB_CWD": "/a/tag"}
    (status,) = listings.jobs_from_json(json.dumps({"RECORDS": [record]})).values()
    assert (status.exit_code, status.label) == (3, "renamed /a/tag")


def test_a_jobs_name_cannot_pass_for_its_state_or_its_times():
    name = "x>, Status <DONE>, 01/01-00:00:00 01/01-00:00:01"
    table = f"7 me RUN q login 2*a:2*b {name} 03/31-14:46:42 default 000:00:00.00 2 32 - 03/31-14:46:44 -\n"
    long = (
        f"Job <7>, Job Name <{name}>, User <me>, Status <RUN>\n"
        "Mon Mar 31 14:46:42: Submitted from host <login>, CWD </a: Done successfully>;\n"
        "Mon Mar 31 14:46:44: Started on 4 Hosts/Processors <2*a> <2*b>;\n Effective: rusage[ngpus_excl_p=0.50]\n"
    )
    shell = answering({"bjobs -u root -l": long, "bjobs": table}, 0)
    (status,) = LegacyLSF(LegacySettings(reserve_per_slot=True)).status(shell, ["7"]).values()
    assert (status.state, clocks(status), status.gpus) == ("running", ["03/31 14:46:44", None], 2)


def table_of(name):
    row = "{} me RUN q login a {} 03/31-14:46:42 default 000:00:00.00 2 32 - 03/31-14:46:44 -\n"
    return row.format(1, name) + row.format(2, "y")


def json_of(name):
    records = [
        f'{{"JOBID": "1", "STAT": "RUN", "JOB_NAME": "{name}"}}',
        '{"JOBID": "2", "STAT": "RUN"}',
        '{"JOBID": "3", "ERROR": "Job <3> is not found"}',
    ]
    return f'{{"RECORDS": [{",".join(records)}]}}'


def history_of(name):
    record = "Job <{}>, Job Name <{}>, User <me>\nMon: Done successfully.\n"
    return record.format(1, name) + record.format(2, "y")


@pytest.mark.parametrize("forged", ["2", "3", "99"])
@pytest.mark.parametrize(
    ("ask", "form", "complaint", "name"),
    [
        (LEGACY.status, table_of, "Job <3> is not found", "x 03/31-14:46:42 default\n@ me DONE q login a y"),
        (CURRENT.status, json_of, "", 'x"}, {"JOBID": "@", "STAT": "DONE", "JOB_NAME": "y'),
        (CURRENT.history, history_of, "Job <3> is not found", "x>\nJob <@>, Job Name <y"),
    ],
)
def test_an_unescaped_name_adds_no_row(ask, form, complaint, name, forged):
    """Not for a job that is listed, nor for one that is gone or was not asked for."""
    assert list(ask(answering({"b": (form("plain"), complaint, 255)}), ["1", "2", "3"])) == ["1", "2"]
    with pytest.raises(Unreadable, match=f"lists the job {forged} "):
        ask(answering({"b": (form(name.replace("@", forged)), complaint, 255)}), ["1", "2", "3"])


def test_an_unescaped_name_replaces_no_field():
    with pytest.raises(Unreadable):
        listings.jobs_from_json(json_of('x", "STAT": "DONE'))


def test_an_unescaped_name_hides_no_row():
    with pytest.raises(Unreadable):
        listings.jobs_from_table(table_of("x is not found\nJOBID y"))


def test_made_up_events_do_not_lessen_what_a_job_used():
    name = "x\nMon Mar 30 11:00:00: Dispatched to <a>;\nMon Mar 30 11:00:01: Done successfully."
    record = (
        f"Job <1>, Job Name <{name}>, User <me>\nMon Mar 30 10:00:00: Dispatched to <4*a>;\n"
        f"Mon Mar 30 10:30:00: Parameters of Job are changed: {name}\nMon Mar 30 12:00:00: Exited with exit code 3.\n"
    )
    (status,) = listings.jobs_from_long(record).values()
    assert (clocks(status), status.cpus, status.exit_code) == (["03/30 10:00:00", "03/30 12:00:00"], 4, 3)
