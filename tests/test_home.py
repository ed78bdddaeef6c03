import os
import shutil
from pathlib import Path

from gpuce.home import Home, user_settings_file
from tests.support import needs


def test_folders_follow_xdg_unless_they_are_named():
    def places(**environ):
        return Home({**environ, "GPUCE_PRETEND": "1"}).base, user_settings_file(environ)

    assert places(HOME="/h") == ("/h/.local/state/gpuce", "/h/.config/gpuce/config.toml")
    assert places(HOME="/h", XDG_STATE_HOME="/s", XDG_CONFIG_HOME="/c") == (
        "/s/gpuce",
        "/c/gpuce/config.toml",
    )
    assert places(XDG_STATE_HOME="/s", GPUCE_HOME="/mine", GPUCE_CONFIG="/my.toml") == ("/mine", "/my.toml")


def test_a_user_with_no_home_gets_a_folder_that_is_nobody_elses(make_driver):
    uid = 5_000_000 + os.getpid()
    gpuce, folder = make_driver(prefix=needs.as_user(uid)), Path(f"/tmp/gpuce-{uid}")
    homeless = {"HOME": "/", "GPUCE_HOME": "", "XDG_STATE_HOME": "", "GPUCE_PRETEND": "1"}
    folder.mkdir()
    try:
        assert "is another user's" in gpuce("ls", env=homeless, status=1).stderr
        folder.rmdir()
        assert gpuce.json("daemon", "status", env=homeless)["home"] == f"{folder}/.local/state/gpuce/pretend"
        assert folder.stat().st_mode & 0o777 == 0o700
    finally:
        shutil.rmtree(folder, ignore_errors=True)
