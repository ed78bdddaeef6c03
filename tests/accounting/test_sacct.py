"""`sacct -P`, whose columns vary and whose free text is not escaped."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.logs import RECORDED

TIMES = "1798177600|1798177660"
GPU = "cpu=1,gres/gpu=1,node=1"


def test_every_column_of_a_real_sacct_with_bars_and_line_breaks_in_the_text(read):
    log = read(RECORDED / "sacct-all.txt")
    assert sorted(log.held) == [*"1234567", "8_0", "8_1", "9+0", "9+1"]
    assert {(run.user, run.queue) for run in log.runs} == {("alice", "gpu")}
    assert (log.held["4"], log.held["9+1"]) == ({"a100": 1}, {"k20m": 2})
    assert (log.importer.damaged, log.importer.skipped["without_gpus"]) == (0, 1)


TEXT = st.lists(st.sampled_from(["|", "\n", "a", " ", "#", "\r", "echo b"]), max_size=12).map("".join)


@pytest.mark.parametrize("end", ["", "|"], ids=["-P", "-p"])
@given(
    columns=st.permutations(["JobID", "Start", "AllocTRES|End", "JobName", "Comment", "SubmitLine"]),
    texts=st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=3),
)
def test_any_text_in_any_order_of_columns(read, end, columns, texts):
    start, finish = TIMES.split("|")
    lines = ["|".join(columns)]
    for job, (name, comment, command) in enumerate(texts, 1):
        row = {"JobID": str(job), "Start": start, "AllocTRES|End": f"gres/gpu={job}|{finish}"}
        row |= {"JobName": name, "Comment": comment, "SubmitLine": command}
        lines.append("|".join(row[column] for column in columns))
    log = read("".join(f"{line}{end}\n" for line in lines))
    assert log.held == {str(job): {None: job} for job in range(1, len(texts) + 1)}
    assert not log.importer.damaged, log.said


def test_empty_cells_in_text_are_not_taken_for_an_empty_allocation(read):
    log = read(f"JobID|JobName|AllocTRES|Comment|Start|End\n7|a|||{GPU}|||b|{TIMES}\n8|a|||b|{TIMES}\n")
    assert (log.held, log.importer.skipped) == ({"7": {None: 1}}, {"not_run": 1})


def test_a_first_line_with_as_many_cells_as_the_header_is_not_the_whole_row(read):
    log = read(f"JobID|SubmitLine|Start|End|AllocTRES\n7|a|b|c|d\ne|{TIMES}|{GPU}\n")
    assert (log.held, log.importer.damaged) == ({"7": {None: 1}}, 0)


def test_text_that_leaves_a_value_in_doubt_is_named(read):
    log = read(f"JobID|JobName|User|Comment|Start|End|AllocTRES\n7|a|bob|alice||{TIMES}|{GPU}\n")
    assert not log.runs and ":2: left out: a `|` in the job's text leaves its User in doubt" in log.said[0]


@pytest.mark.parametrize("last", ["", "|WorkDir"])
def test_a_row_that_is_cut_within_its_text_is_not_completed_by_the_next(read, last):
    log = read(f"JobID|JobName|Start|End|AllocTRES{last}\n7|tra\n8|b|{TIMES}|{GPU}{last}\n9|c")
    assert list(log.held) == ["8"]
    assert [said.split(":")[1] for said in log.said] == ["2", "4"]


def test_a_row_that_is_commented_out_is_passed_over(read):
    log = read(f"# x\nJobID|JobName|Start|End|AllocTRES\n#7|a|{TIMES}|{GPU}\n8|b|{TIMES}|{GPU}\n")
    assert (list(log.held), log.said) == (["8"], [])


def test_raw_ids_are_taken_with_a_warning(read):
    log = read(f"Start|End|AllocTRES|JobIDRaw\n{TIMES}|{GPU}|7\n{TIMES}|{GPU}|7.batch\n")
    (said,) = log.said
    assert list(log.held) == ["7"] and "for 1 job, took JobIDRaw for JobID" in said


@pytest.mark.parametrize(
    "header", ["JobID      State ", "  End JobIDRaw ", "JobID,End", "JobID\tEnd", '"JobID"|"End"']
)
def test_columns_that_are_divided_otherwise_are_refused_with_the_remedy(read, header):
    assert "unless it is given -P" in read(f"{header}\n------- -------- \n").said[0]


def rows(*jobs):
    return "JobID|User|Start|End|AllocTRES\n" + "".join(f"{job}|{TIMES}|{GPU}\n" for job in jobs)


def test_an_id_that_was_saved_as_a_number_is_told_from_a_step(read):
    log = read(rows("100|ann", "100.0|", "101.0|ann", "101.0|", "101.1|", "102.0|ann"))
    assert ([run.native_id for run in log.runs], log.said) == (["100", "101", "102"], [])


@pytest.mark.parametrize("job", ["101.0|", "1.01E+07|ann"])
def test_an_id_that_cannot_be_told_is_named(read, job):
    log = read(rows(job))
    assert not log.runs and log.importer.damaged == 1 and "saved it as a number" in log.said[0]


@pytest.mark.parametrize(
    "lines",
    [
        [
            "JobID|JobName|Start|End|AllocTRES",
            *(f"{job}|a|b|{TIMES}|{GPU}" for job in ("7", "7.batch", "7.0")),
        ],
        ["JobID|Start|End|AllocTRES|JobName", *(f"{job}|{TIMES}|{GPU}|a|b\nc" for job in ("7", "7.0"))],
    ],
)
def test_the_warning_about_surplus_bars_counts_each_job_once_and_no_step(read, lines):
    (said,) = read("".join(f"{line}\n" for line in lines)).said
    assert "for 1 job, took a surplus" in said
