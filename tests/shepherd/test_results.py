"""What a job writes to $GPUCE_RESULT, and the variables that come with it."""

import json
import os
import signal
import sys
import time

import pytest

from gpuce.model.receipts import checked, within_holdings
from gpuce.model.results import MOST_BYTES, UnusableResult, parse_result
from gpuce.shepherd import files
from gpuce.testing.driver import eventually
from tests.support import system


def nested(levels):
    return b'{"a":' * levels + b"1" + b"}" * levels


@pytest.mark.parametrize(
    ("written", "result"),
    [
        (b"{}", {}),
        (b'{"a": NaN, "b": [Infinity, -Infinity, 1e999], "c": 1}', {"a": None, "b": [None] * 3, "c": 1}),
        (b'{"flops": 3e21, "seed": 18446744073709551615}', {"flops": 3e21, "seed": 2**64 - 1}),
        (b'{"a": 1%s, "b": false, "c": null}' % (b"0" * 400), {"a": None, "b": False, "c": None}),
        ('{"é": "😀"}\r\n'.encode("utf-8-sig"), {"é": "😀"}),
        ('{"é": 1}'.encode("utf-16"), {"é": 1}),
        (rb'{"\ud800": "a\udcff"}', {"\ufffd": "a\ufffd"}),
        (nested(16), json.loads(nested(16))),
        (b'{"a":"%s"}' % (b"x" * (MOST_BYTES - 8)), {"a": "x" * (MOST_BYTES - 8)}),
    ],
    ids=range(9),
)
def test_a_result_becomes_strict_json_that_a_shared_queue_believes(written, result):
    assert parse_result(written) == result
    assert within_holdings(checked({"exit_code": 0, "result": result}))["result"] == result


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (b"\n", "is empty"),
        (b"0.25", "not a JSON object"),
        (b"[{}]", "not a JSON object"),
        (b"{'loss': 1}", "line 1, column 2"),
        (b'{"a": 1}\n{"a": 2}\n', "Extra data at line 2"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b'{"a": %s}' % (b"1" * 5000), "too many digits"),
        (nested(17), "more than 16 levels"),
        (b'{"a": %s}' % (b"[" * 8000 + b"]" * 8000), "more than 16 levels"),
        (b'{"a":"%s"}' % (b"x" * (MOST_BYTES - 7)), "larger than 16 KiB"),
    ],
    ids=range(10),
)
def test_what_is_no_result_is_refused_with_its_fault(written, words):
    with pytest.raises(UnusableResult, match=words):
        parse_result(written)


@pytest.mark.parametrize("forged", [None, [1], {"a": "x" * MOST_BYTES}, json.loads(nested(17))], ids=range(4))
def test_a_receipt_that_its_owner_gave_a_bad_result_loses_only_that(forged):
    receipt = checked({"exit_code": 3, "result": forged, "warnings": ["earlier"]})
    assert "result" not in receipt and receipt["exit_code"] == 3
    assert "$GPUCE_RESULT" in receipt["warnings"][0] and receipt["warnings"][1] == "earlier"


def answer_files(gpuce):
    return sorted(
        path.name for suffix in (files.RESULT, files.DONE) for path in gpuce.home.rglob(f"*{suffix}")
    )


def test_a_job_keeps_its_result_however_it_ends_and_a_bad_one_is_a_warning(gpuce):
    write = 'echo \'{"loss": NaN, "n": 1}\' >"$GPUCE_RESULT"'
    good = {
        f'{write}; touch "$GPUCE_DONE"': "succeeded",
        f"{write}; exit 3": "failed",
        'cd /; echo \'{"loss": null, "n": 1}\' >"$GPUCE_RESULT.new"; mv "$GPUCE_RESULT"{.new,}': "succeeded",
    }
    bad = {
        'mkfifo "$GPUCE_RESULT"': "not a plain file",
        'echo {} >linked; ln -s "$PWD/linked" "$GPUCE_RESULT"': "not a plain file",
        'truncate -s 1G "$GPUCE_RESULT"': "larger than 16 KiB; the file is /",
    }
    gpuce.write("lines", "\n".join([*good, *bad, 'test ! -e "$GPUCE_RESULT"']))
    jobs = gpuce.sweep("--commands", "lines")
    shown = [gpuce.finish(job) for job in jobs]
    for one, state in zip(shown, good.values(), strict=False):
        assert (one["state"], one["result"], one["warnings"]) == (state, {"loss": None, "n": 1}, [])
    for one, words in zip(shown[len(good) :], bad.values(), strict=False):
        assert (one["state"], one["result"]) == ("succeeded", None) and words in one["warnings"][0]
    assert (shown[-1]["state"], shown[-1]["result"], shown[-1]["warnings"]) == ("succeeded", None, [])
    assert answer_files(gpuce) == [os.path.basename(shown[-2]["warnings"][0])]
    gpuce("purge", jobs[-2])
    assert answer_files(gpuce) == []


def test_each_attempt_starts_with_no_result(gpuce):
    script = 'test ! -e "$GPUCE_RESULT" && [ $GPUCE_ATTEMPT = 2 ] && exit; echo {} >"$GPUCE_RESULT"; exit 1'
    shown = gpuce.finish(gpuce.submit("--retries", 1, "--", "sh", "-c", script))
    assert (shown["state"], shown["attempts"], shown["result"]) == ("succeeded", 2, None)


def test_a_job_in_the_foreground_has_its_deadline_and_hands_none_of_it_on(gpuce):
    gpuce.write("inner", 'echo "${GPUCE_DEADLINE-none}"; echo \'{"inner": 1}\' >"$GPUCE_RESULT"')
    script = 'echo $GPUCE_DEADLINE; echo \'{"outer": 1}\' >"$GPUCE_RESULT"; "$0" -m gpuce run -- sh inner'
    began = time.time()
    deadline, inner = gpuce("run", "--time", "1h", "--", "sh", "-c", script, sys.executable).stdout.split()
    assert int(began) + 3600 <= int(deadline) <= time.time() + 3600 and inner == "none"
    assert [gpuce.show(job)["result"] for job in (1, 2)] == [{"outer": 1}, {"inner": 1}]


def test_a_sandboxs_epilogue_can_write_the_result(gpuce):
    gpuce.write("after.sh", '#!/bin/sh\necho "{\\"n\\": $(cat out)}" >"$GPUCE_RESULT"\n', 0o755)
    jdl = 'Executable = "/bin/echo"; Arguments = "7"; StdOutput = "out";'
    jdl += ' Epilogue = "after.sh"; InputSandbox = {"after.sh"};'
    assert gpuce.finish(gpuce.submit(gpuce.write("job.jdl", f"[{jdl}]")))["result"] == {"n": 7}


def test_on_a_shared_site_only_its_owner_sees_a_result(folder, standin):
    with system.running(folder, "", standin.environ) as site:
        ann, bob = site.user("daemon"), site.user("bin")
        job = ann.submit("--", "sh", "-c", 'echo \'{"flops": 3e21}\' >"$GPUCE_RESULT"')
        assert ann.finish(job)["result"] == {"flops": 3e21}
        assert bob.show(job)["result"] is None


def test_a_job_whose_shepherd_is_killed_keeps_its_result_so_far(gpuce):
    job = gpuce.submit("--", "sh", "-c", 'echo \'{"step": 7}\' >"$GPUCE_RESULT"; exec sleep 900')

    def saved():
        return [path for path in gpuce.home.rglob(f"*{files.PROGRESS}") if "step" in path.read_text()]

    os.kill(files.taker(str(eventually(saved)[0].with_suffix(""))).pid, signal.SIGKILL)
    shown = gpuce.finish(job)
    assert (shown["state"], shown["result"]) == ("lost", {"step": 7})
