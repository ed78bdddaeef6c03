import json
import os
import sqlite3
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import pytest

from gpuce.accounting.logs.format import ImportOptions
from gpuce.accounting.logs.importer import Importer
from gpuce.cli import main
from gpuce.home import Home
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store.accounts.imported import add_records
from gpuce.store.database import FORMAT
from gpuce.store.usage import insert, to_rows
from tests.support.apelserver import ApelServer


class Accounts:
    """A state folder with records put straight into it, and the commands run in this process."""

    def __init__(self, folder, capsys):
        self.folder = folder
        self.home = Home()
        self.settings = folder / "config.toml"
        self.settings.write_text("")
        self.stores = {}
        self._capsys = capsys

    @staticmethod
    def run(
        native_id, start="2025-01-15T10:00Z", hours=1, gpus=1, busy=None, kwh=None, model="A100", **fields
    ):
        at, seconds = datetime.fromisoformat(start).timestamp(), hours * 3600
        measured = 0 if busy is None else gpus * seconds
        held = HeldDevices(model, gpus, "gpu", measured, measured * (busy or 0), kwh and kwh * 3.6e6)
        usage = RunUsage("slurm", str(native_id), "slurm", "alice", at, at + seconds, holdings=(held,))
        return usage._replace(**fields)

    def imported(self, *runs):
        add_records(self.home, runs)

    def own(self, *runs, instance=None):
        """The store stays open, as under a live daemon."""
        folder = self.folder / "state/hosts" / (instance or os.uname().nodename)
        if folder not in self.stores:
            folder.mkdir(parents=True, exist_ok=True)
            schema = files("gpuce.store").joinpath(f"formats/{FORMAT}.sql").read_text()
            self.stores[folder] = sqlite3.connect(folder / "store.db")
            self.stores[folder].executescript(
                f"PRAGMA journal_mode = WAL; {schema}; PRAGMA user_version = {FORMAT}"
            )
        with self.stores[folder] as store:
            store.executemany(insert("verified"), [row for run in runs for row in to_rows(run, run.verified)])
        return folder

    def __call__(self, *words, status=0):
        assert main(list(map(str, words))) == status, self._capsys.readouterr()
        return self._capsys.readouterr()

    def json(self, *words):
        return json.loads(self(*words, "--json").out)


@pytest.fixture
def accounts(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GPUCE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("GPUCE_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("GPUCE_PRETEND", "0")
    made = Accounts(tmp_path, capsys)
    yield made
    for store in made.stores.values():
        store.close()


class Read:
    def __init__(self, path, **options):
        self.said = []
        self.importer = Importer(ImportOptions(**{"zone": UTC, **options}), self.said.append)
        self.runs = list(self.importer.read(str(path)))
        self.held = {run.native_id: {one.model: one.devices for one in run.holdings} for run in self.runs}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log"

    def read(content, **options):
        if isinstance(content, Path):
            return Read(content, **options)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(errors="surrogateescape"))
        return Read(path, **options)

    return read


@pytest.fixture
def server():
    return ApelServer()


@pytest.fixture
def deliver(accounts, server):
    """Publishes every kind of text record, has the server store them, and returns the command's JSON."""

    def run(*words):
        out = accounts.folder / "outgoing"
        outcome = accounts.json("apel", "--site=S", "--records=jobs,summaries,sync", "--out", out, *words)
        server.receive(out)
        return outcome

    return run
