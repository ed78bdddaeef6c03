import sqlite3
from contextlib import closing

from gpuce.store.database import FORMAT
from tests.support.jobs import host_folder


def test_a_newer_or_damaged_store_is_refused_and_left_as_it_is(gpuce):
    gpuce("submit", "--wait", "--", "true")
    gpuce("daemon", "stop")
    store = host_folder(gpuce) / "store.db"
    sound = store.read_bytes()
    with closing(sqlite3.connect(store)) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT + 1}")

    for content, message in (
        (store.read_bytes(), "Upgrade gpuce"),
        (b"junk" * 100 + sound[400:], "is damaged"),
    ):
        store.write_bytes(content)
        assert message in gpuce("submit", "--", "true", status=1).stderr
        assert message in gpuce("doctor", status=1).stdout
        assert store.read_bytes() == content

    store.write_bytes(sound)
    assert gpuce.show(1)["state"] == "succeeded"
