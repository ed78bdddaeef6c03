import os
import threading

from gpuce.shepherd.sharedlogs import empty_once
from gpuce.targets.direct import CopiedLogs


def test_no_job_writes_while_another_is_still_to_empty_the_log(tmp_path, monkeypatch):
    log = tmp_path / "log"
    log.write_text("old ")
    order = {"context": str(tmp_path / "context.json"), "shared_logs": [str(log)]}

    def job(word):
        empty_once(order)
        with log.open("a") as file:
            file.write(word)

    second, truncate = threading.Thread(target=job, args=["second "]), os.truncate

    def slow_truncate(path, size):
        monkeypatch.undo()
        second.start()
        second.join(0.3)
        truncate(path, size)

    monkeypatch.setattr(os, "truncate", slow_truncate)
    job("first ")
    second.join()
    assert sorted(log.read_text().split()) == ["first", "second"]


def test_logs_that_are_copied_from_a_node_are_emptied_once_too(tmp_path):
    log = tmp_path / "log"
    log.write_text("old ")
    order = {"context": str(tmp_path / "context.json"), "shared_logs": [str(log)], "append": True}
    for job in "12":
        own = {"attempt": 1, "files": str(tmp_path / job / "1"), "stdout": str(log), "stderr": None}
        CopiedLogs(order | own).add("stdout", job.encode(), 1)
    assert log.read_text() == "12"
