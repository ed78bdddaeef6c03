import sqlite3

import pytest

from gpuce.accounting.books import book_path
from gpuce.accounting.imported import add_records, open_imported
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.usage import Holding, Usage
from gpuce.store.usage import read_usage

RUN = Usage("slurm", "7", "slurm", "alice", 1000, 4600, holdings=(Holding(None, 3),))


@pytest.fixture
def home(tmp_path):
    return Home({"GPUCE_HOME": str(tmp_path / "state")})


def kept(home):
    with open_imported(home) as book:
        return list(read_usage(book, "1"))


def test_a_run_is_kept_once_however_a_second_log_describes_it(home):
    by_model = RUN._replace(holdings=(Holding("a100", 2), Holding("k20m", 1)))
    requeued = by_model._replace(started_at=5000, ended_at=6000)
    assert add_records(home, [RUN, RUN]) == (1, 1)
    assert add_records(home, [by_model, requeued]) == (1, 1)
    assert kept(home) == [RUN, requeued]


def test_bytes_that_are_not_utf8_are_spelt_out(home):
    add_records(home, [RUN._replace(user="zoë\udcff")])
    assert kept(home)[0].user == "zoë\\xff"


def test_a_newer_or_damaged_file_is_refused_and_left_alone(home):
    add_records(home, [RUN])
    path = book_path(home, "imported")
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(GpuceError, match="format 99"):
        add_records(home, [RUN])
    with open(path, "w") as file:
        file.write("x" * 4096)
    with pytest.raises(GpuceError, match="damaged"):
        add_records(home, [RUN])
