"""The PBS family's builders and parsers. The recordings are from Torque 6.1.3 and OpenPBS 23.06."""

import re
import socket
import time
from pathlib import Path

import pytest

from gpuce.targets.batch import BatchSettings, CommandFailed, Refused, Unreadable
from gpuce.targets.pbs import openpbs, records, torque
from gpuce.targets.pbs.detect import AnyPBS, AnyPBSSettings
from gpuce.targets.pbs.maui import Maui, MauiSettings
from tests.support import needs
from tests.support.schedulers.offline import answering, brief, directives, handover

TORQUE, MAUI = torque.Torque(BatchSettings()), Maui(MauiSettings())
OPENPBS = openpbs.OpenPBS(openpbs.OpenPBSSettings())
ACTIVE = {"0.node01": "running", "1.node01": "waiting", "2.node01": "held"}
RECORDED = [f"{number}.node01" for number in range(21)]


def recorded(name):
    return (Path(__file__).parent / "recordings" / name).read_text()


def nodes(*shapes):
    """Torque's listing of nodes with two cards each, from their properties and their cards' name."""
    cards = "gpu[1]=gpu_product_name={0};gpu_memory_total={1} MB,gpu[0]=gpu_product_name={0};gpu_memory_total={1} MB"
    return "\n".join(
        f"n{n}\n     state = free\n     properties = {properties}\n     gpus = 2\n"
        + (f"     gpu_status = {cards.format(name, 40960 if 'A100' in name else 11441)}\n" if name else "")
        for n, (properties, name) in enumerate(shapes)
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qstat-x.running-queued-held.xml", ACTIVE),
        ("qstat-f.running-queued-held.txt", ACTIVE),
        ("qstat-f-1.running-queued-held.txt", ACTIVE),
        ("qstat-x.completed.xml", {"0.node01": "ended"}),
        (
            "qstat-f-1.completed.txt",
            {"0.node01": "ended", "2.node01": "cancelled", "19.node01": "cancelled", "20.node01": "timeout"},
        ),
    ],
)
def test_torques_listings(name, expected):
    statuses = TORQUE.status(answering({"qstat": recorded(f"torque/{name}")}), list(expected))
    assert brief(statuses) == expected and statuses["0.node01"].node == "node01"
    if "1.node01" in expected:
        assert (
            statuses["1.node01"].reason == "Not Running: Not enough of the right type of nodes are available"
        )


@pytest.mark.parametrize("declaration", ['<?xml version="1.0"?>\n', ""])
def test_several_documents_and_an_unknown_id(declaration):
    document = declaration + "<Data><Job><Job_Id>{}</Job_Id><job_state>{}</job_state></Job></Data>\n"
    reply = (
        document.format("0.a", "R") + document.format("2.a", "Z"),
        "qstat: Unknown Job Id Error 9.a\n",
        153,
    )
    assert brief(TORQUE.status(answering({"qstat": reply}), ["0.a", "2.a", "9.a"])) == {
        "0.a": "running",
        "2.a": "unknown",
    }
    assert TORQUE.status(answering({"qstat": ("", *reply[1:])}), ["9.a"]) == {}


@pytest.mark.parametrize("scheduler", [TORQUE, OPENPBS])
def test_what_is_not_a_listing_is_never_an_empty_one(scheduler):
    xml, json = recorded("torque/qstat-x.completed.xml"), recorded("openpbs/qstat-f-json.active.json")
    for reply in "Maintenance tonight\n", "<html></html>", "[]", "{}", "Job Id: 1.a\n", xml[:900], json[:900]:
        with pytest.raises(Unreadable):
            scheduler.status(answering({"qstat": reply}), ["1.a"])
    for complaint in "qstat: Unknown Job Id 1.a\nqstat: cannot connect to server b\n", "":
        with pytest.raises(CommandFailed):
            scheduler.status(answering({"qstat": ("", complaint, 153)}), ["1.a"])
    with pytest.raises(Unreadable):
        scheduler.inventory(answering({"pbsnodes": "Maintenance\n"}))
    with pytest.raises(Unreadable):
        scheduler.find(answering({"q": "Maintenance\n"}), "name", 1)


def test_wrapped_values_and_values_with_newlines():
    wrapped, whole = (
        records.jobs_from_text(recorded(f"torque/qstat-{form}.running-queued-held.txt"))
        for form in ("f", "f-1")
    )
    assert wrapped["0.node01"]["Variable_List"] == whole["0.node01"]["Variable_List"]
    jobs = records.jobs_from_text(needs.public("torque/qstat-f.raw-newlines.txt").read_text())
    assert "".join(job["job_state"] for job in jobs.values()) == "HRRCQQQQQC"
    assert "\n*** error from copy\n" in jobs["543984"]["sched_hint"]
    assert torque.statuses(jobs)["555716"].node == "r2i4n13"


def test_torques_cards_have_their_readings():
    replies = {"pbsnodes": recorded("torque/pbsnodes-a.busy.txt"), "qstat": "<Data></Data>"}
    (node,) = TORQUE.inventory(answering(replies))
    assert (node.cpus, node.memory_bytes, node.down) == (8, 24681188 << 10, None)
    assert [(card.index, card.state, card.mode) for card in node.cards] == [
        (index, "allocated", "exclusive_process") for index in (0, 1)
    ]
    card = node.cards[0]
    assert (card.model, card.memory_bytes, card.utilization, card.temperature) == (
        "Tesla K80",
        11441 << 20,
        0,
        35,
    )
    idle = recorded("torque/pbsnodes-a.idle.txt").replace("state = free", "state = offline\n     note = fan")
    (node,) = TORQUE.inventory(answering({"pbsnodes": idle}))
    assert [card.state for card in node.cards] == ["free", "free"] and node.down == "its node is offline: fan"


def test_cards_without_readings():
    replies = {
        "pbsnodes": nodes(("batch,k80", "")).replace("n0", "node01") + "     jobs = 0-1/0.node01\n",
        "qstat": recorded("torque/qstat-x.running-queued-held.xml"),
    }
    (node,) = TORQUE.inventory(answering(replies))
    assert [(card.model, card.state, card.utilization) for card in node.cards] == [
        ("k80", "allocated", None)
    ] * 2
    found = TORQUE.inventory(
        answering({"pbsnodes": needs.public("torque/pbsnodes.gtx1080ti.txt").read_text()})
    )
    assert [(card.model, card.memory_bytes) for node in found for card in node.cards] == [
        ("GeForce GTX 1080 Ti", None)
    ] * 2


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({}, "1:gpus=1:default"),
        ({"gpus": 0}, "1"),
        ({"gpus": 2, "gpu_mode": "exclusive_process"}, "1:gpus=2:exclusive_process"),
        ({"gpu_mode": "prohibited"}, "1:gpus=1:default"),
        (
            {"gpu_model": "k80", "cpus": 4, "nodes": 2, "constraint": "ib,ssd"},
            "2:ppn=4:gpus=1:default:ib:ssd:k80",
        ),
    ],
)
def test_torques_request(request_, expected):
    assert directives(TORQUE, **request_)[:2] == [f"-l nodes={expected}", "-r n"]


def test_a_model_or_a_size_becomes_a_property_that_leads_only_to_it():
    def words(*shapes, **request):
        return directives(TORQUE, answering({"pbsnodes": nodes(*shapes)}), **request)[0].partition("default")[
            2
        ]

    k80, a100 = "Tesla K80", "NVIDIA A100"
    assert words(("gpu,old", k80), ("gpu,new", a100), gpu_model="a100") == ":new"
    assert words(("gpu,old", k80), ("gpu,ib,a100", a100), gpu_mem=30 << 30) == ":a100"
    assert words(("gpu", k80), gpu_model="k80") == ""
    with pytest.raises(Refused, match="no node property"):
        words(("gpu", k80), ("gpu", a100), gpu_model="a100")


@pytest.mark.parametrize("scheduler", [TORQUE, MAUI, OPENPBS])
def test_users_text_stays_out_of_the_script(scheduler):
    script = handover(scheduler, size=3, time=90000.5, queue="$(a)", account="$(b)", native=("-N", "$(c)"))
    assert (
        not re.search(r"\$\([abc]\)", script.text)
        and "-l walltime=25:00:01" in script.text
        and " 1-3\n" in script.text
    )
    assert script.command[-9:] == ["-q", "$(a)", "-A", "$(b)", "-N", "$(c)", "-N", "job.tag", "script"]
    assert scheduler.parse_ids("Welcome!\n0[].a.b\n", 2) == ["0[1].a.b", "0[2].a.b"]
    for request in {"constraint": "x\n#PBS -V"}, {"constraint": "x=$(id)"}, {"gpu_model": "a100 -V"}:
        with pytest.raises(Refused, match="cannot be said"):
            handover(scheduler, **request)


def test_maui_counts_for_each_task():
    assert {"-l nodes=1", "-W x=GRES:gpu@2"} < set(directives(MAUI, gpus=2, gpu_mode="exclusive_process"))
    assert {"-l nodes=1:ppn=2", "-W x=GRES:gpu@2"} < set(directives(MAUI, gpus=4, cpus=2))
    assert not [line for line in directives(MAUI, gpus=0, cpus=3) if "GRES" in line]
    with pytest.raises(Refused, match="multiple"):
        directives(MAUI, gpus=1, cpus=4)


def test_maui_where_torque_knows_of_no_gpu():
    job = "<Job_Id>1.a</Job_Id><job_state>R</job_state><exec_host>n1/0-1,5</exec_host><x>GRES:card@1</x>"
    shell = answering(
        {
            "pbsnodes": "n1\n     state = free\n     jobs = 0-1,5/1.a\n",
            "qstat": f"<Data><Job>{job}</Job></Data>",
        }
    )
    assert MAUI.inventory(shell) is None
    (node,) = Maui(MauiSettings(gres="card", node_gpus={"n1": 4})).inventory(shell)
    assert [card.state for card in node.cards] == ["allocated"] * 3 + ["free"]


@pytest.mark.parametrize("name", ["qstat-f-json.active.json", "qstat-f.active.txt"])
def test_openpbs_listings(name):
    statuses = OPENPBS.status(answering({"qstat": recorded(f"openpbs/{name}")}), RECORDED)
    assert (statuses["1.node01"].state, statuses["1.node01"].node) == ("running", "node01")
    assert (
        statuses["2.node01"].reason == "Not Running: Insufficient amount of resource: ngpus (R: 1 A: 0 T: 2)"
    )
    if name.endswith("json"):
        assert [status.parked for status in statuses.values()] == [False] * 3 + [True] * 2
        assert statuses["3.node01"].state == "held" and "h100 != k80" in statuses["5.node01"].reason


def test_openpbs_history():
    expected = {
        "1.node01": "ended",
        "3.node01": "cancelled",
        "10.node01": "cancelled",
        "11.node01": "timeout",
    }
    shell = answering({"qstat -x": recorded("openpbs/qstat-xf.finished.txt")})
    assert brief(OPENPBS.history(shell, list(expected))) == expected
    jobs = records.jobs_from_json(recorded("openpbs/qstat-xf-json.finished.json"))
    assert expected.items() < brief(openpbs.statuses(jobs)).items()
    off = "", "qstat: PBS is not configured to maintain job history \n", 0
    assert OPENPBS.history(answering({"qstat": off}), ["1.node01"]) == {}


def test_a_task_that_finished_is_not_cancelled_with_its_array():
    task = {"job_state": "F", "substate": 91, "Exit_status": 1}
    jobs = {"6[1].a": task | {"comment": "Subjob finished"}, "6[2].a": task}
    assert brief(openpbs.statuses(jobs)) == {"6[1].a": "ended", "6[2].a": "cancelled"}


def test_pbs_professional_before_json():
    text = needs.public("openpbs/qstat-f.pbspro-2013.txt").read_text()
    shell = answering({"qstat -f -F": ("", "qstat: invalid option -- 'F'\nusage: qstat", 2), "qstat": text})
    assert brief(OPENPBS.status(shell, ["68350", "69301"])) == {
        "68350.mycluster": "waiting",
        "69301.mycluster": "running",
    }


def test_openpbs_hosts_and_requests():
    listing = recorded("openpbs/pbsnodes-av.busy.txt")
    second = listing.replace("node01\n", "node01[1]\n", 1).replace("assigned.ngpus = 2", "assigned.ngpus = 1")
    shell = answering({"pbsnodes": f"{listing}\n{second}"})
    (node,) = OPENPBS.inventory(shell)
    assert (node.name, node.cpus) == ("node01", 16)
    assert [(card.model, card.state) for card in node.cards] == [("k80", "allocated")] * 3 + [("k80", "free")]
    assert directives(OPENPBS, shell, gpus=2, gpu_model="K80", mem=1 << 30, constraint="ib")[:2] == [
        "-l select=1:ncpus=1:mem=1024mb:ngpus=2:gpu_model=k80:ib=True",
        "-r n",
    ]
    assert directives(OPENPBS, nodes=2, gpus=0)[:2] == ["-l select=2:ncpus=1", "-l place=scatter"]
    assert (
        directives(OPENPBS, gpus=0, cpus=6, tasks_per_node=2)[0]
        == "-l select=1:ncpus=6:mpiprocs=2:ompthreads=3"
    )
    with pytest.raises(Refused, match="ngpus"):
        directives(OPENPBS, constraint="ngpus=0")


def test_which_pbs_it_is():
    def dialect(reply):
        return type(AnyPBS(AnyPBSSettings()).dialect(answering({"qstat --version": reply})))

    assert dialect("pbs_version = 23.06.06\n") is openpbs.OpenPBS
    assert (
        dialect("Version: 6.1.3\nCommit: ccdab3b\n") is dialect(("", "version: 2.5.13\n", 0)) is torque.Torque
    )
    with pytest.raises(Unreadable, match="kind"):
        dialect(("", "SGE 8.1.9\nusage: qstat [options]", 1))


def at(clock):
    return time.mktime(time.strptime(f"2026-12-25 {clock}", "%Y-%m-%d %H:%M:%S"))


def figures(status):
    return status.started_at, status.ended_at, status.gpus, status.cpus, status.exit_code, status.label


@pytest.mark.parametrize("name", ["qstat-x.completed.xml", "qstat-f-1.completed.txt"])
def test_torques_figures_and_label(name):
    status = TORQUE.status(answering({"qstat": recorded(f"torque/{name}")}), RECORDED)["0.node01"]
    assert figures(status) == (at("05:56:47"), at("05:57:13"), 2, 2, 3, "gpu2 /home/alice")


@pytest.mark.parametrize("name", ["qstat-xf-json.finished.json", "qstat-xf.finished.txt"])
def test_the_figures_and_label_of_openpbs(name):
    statuses = OPENPBS.status(answering({"qstat": recorded(f"openpbs/{name}")}), RECORDED)
    assert figures(statuses["1.node01"]) == (at("06:00:12"), at("06:00:35"), 2, 2, 3, "pb-gpu2 /home/alice")
    assert figures(statuses["3.node01"])[:2] == (None, None)
    assert all(status.label for status in statuses.values())


@pytest.mark.parametrize(
    ("attributes", "sees"),
    [
        ("", False),
        ("query_other_jobs = False", False),
        ("query_other_jobs = True", True),
        ("server_host = ce.example.org", True),
        ("managers = root@head.example.org,\n\troot@CE.example.org", True),
        ("operators = root@*.example.org", True),
        ("operators = -root@ce.example.org,root@*.example.org", False),
        ("operators = alice@ce.example.org,root@head.example.org", False),
        ("acl_roots = root@ce.example.org", False),
    ],
)
def test_whether_root_sees_the_jobs_of_others(monkeypatch, attributes, sees):
    monkeypatch.setattr(socket, "getfqdn", lambda: "ce.example.org")
    shell = answering(
        {"qstat -B": f"Server: head.example.org\n    server_state = Active\n    {attributes}\n"}, 1
    )
    if sees:
        assert TORQUE.witness(shell, {}) is shell
    else:
        with pytest.raises(Refused, match=r"operators \+= root@ce\.example\.org"):
            TORQUE.witness(shell, {})


@pytest.mark.parametrize(("scheduler", "empty"), [(TORQUE, "<Data></Data>"), (OPENPBS, '{"pbs_version": 1}')])
def test_for_root_a_job_is_gone_only_if_the_server_says_so(scheduler, empty):
    gone = empty, "qstat: Unknown Job Id 7[].head\n", 153
    assert scheduler.status(answering({"qstat": gone}, 1), ["7[1].head"]) == {}
    for reply in empty, gone:
        with pytest.raises(Unreadable, match="neither lists"):
            scheduler.status(answering({"qstat": reply}, 1), ["7[1].head", "8.head"])


def test_root_asks_no_server_that_an_id_names():
    replies = {
        "qstat -x -t 7 8": ("", "qstat: Unknown Job Id Error 7.a\nqstat: Unknown Job Id Error 8.a", 153)
    }
    assert TORQUE.status(answering(replies, 1), ["7.elsewhere", "8.head@elsewhere"]) == {}


def test_unescaped_text_cannot_pass_for_a_jobs_state():
    start = "Job Id: 1.a\n    job_state = R\n    Variable_List = X="
    for text in "\n    Exit_status = 0\n    Exit_status = 1\n", "\n\nJob Id: 1.a\n    comment = x\n":
        with pytest.raises(Unreadable):
            records.jobs_from_text(start + text)
    with pytest.raises(Unreadable):
        states = "<job_state>R</job_state><job_state>C</job_state>"
        records.jobs_from_xml(f"<Data><Job><Job_Id>1.a</Job_Id>{states}</Job></Data>")


def text_listing(name):
    return f"Job Id: 1.a\n    Job_Name = {name}\n    job_state = R\n\nJob Id: 2.a\n    job_state = R\n"


def xml_listing(name):
    return (
        f"<Data><Job><Job_Id>1.a</Job_Id><Job_Name>{name}</Job_Name><job_state>R</job_state></Job>"
        "<Job><Job_Id>2.a</Job_Id><job_state>R</job_state></Job></Data>"
    )


def json_listing(name):
    jobs = f'"1.a": {{"Job_Name": "{name}", "job_state": "R"}}, "2.a": {{"job_state": "R"}}'
    return f'{{"pbs_version": "1", "Jobs": {{{jobs}}}}}'


@pytest.mark.parametrize("forged", ["2.a", "2.b", "1[1].a", "3.a", "99.a"])
@pytest.mark.parametrize(
    ("scheduler", "form", "name"),
    [
        (TORQUE, text_listing, "x\n    job_state = C\n\nJob Id: ID\n    Job_Name = x"),
        (TORQUE, xml_listing, "x</Job_Name><job_state>C</job_state></Job><Job><Job_Id>ID</Job_Id><Job_Name>"),
        (OPENPBS, json_listing, 'x", "job_state": "F"}, "ID": {"Job_Name": "x'),
    ],
)
def test_an_unescaped_name_adds_no_row(scheduler, form, name, forged):
    """The name ends its own job, and gives the rest of the record to one that is listed, gone or not asked for."""

    def status(name):
        reply = form(name), "qstat: Unknown Job Id 3.a\n", 153
        return brief(scheduler.status(answering({"qstat": reply}), ["1.a", "2.a", "3.a"]))

    assert status("plain") == {"1.a": "running", "2.a": "running"}
    with pytest.raises(Unreadable):
        status(name.replace("ID", forged))


def test_a_complaint_about_one_task_leaves_the_others_listed():
    reply = "Job Id: 17[2].a\n    job_state = R\n", "qstat: 17[1].a Job has finished, use -x\n", 35
    assert brief(OPENPBS.status(answering({"qstat": reply}), ["17[1].a", "17[2].a"])) == {
        "17[2].a": "running"
    }


def test_a_job_that_spoils_the_whole_listing_leaves_the_nodes_known():
    spoilt = text_listing("x\n    job_state = C")
    (node,) = TORQUE.inventory(
        answering({"pbsnodes": recorded("torque/pbsnodes-a.busy.txt"), "qstat": spoilt})
    )
    assert len(node.cards) == 2
