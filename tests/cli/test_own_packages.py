"""gpuce's processes use gpuce's packages, whatever the user's programs are given."""

import pytest

WRONG = "raise SystemExit('the wrong release')"


def test_another_release_of_a_package_is_only_for_the_job(gpuce):
    (gpuce.folder / "theirs").mkdir()
    for name in "msgspec", "pynvml", "rich", "sqlite3":
        gpuce.write(f"theirs/{name}.py", WRONG)
    gpuce.environ["PYTHONPATH"] = theirs = str(gpuce.folder / "theirs")

    assert "8 free" in gpuce("gpus").stdout
    assert gpuce.output(gpuce.submit("--", "printenv", "PYTHONPATH")) == f"{theirs}\n"
    assert gpuce("run", "--", "printenv", "PYTHONPATH").stdout == f"{theirs}\n"


@pytest.mark.slow
def test_modules_in_the_folder_of_the_first_command_do_not_reach_the_daemon(gpuce):
    gpuce.write("msgspec.py", WRONG)
    assert gpuce.output(gpuce.submit("--", "echo", "ran")) == "ran\n"
