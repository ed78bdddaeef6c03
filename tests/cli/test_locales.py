"""Paths keep their bytes, and jobs their variables, in any locale."""

import os
import subprocess
import sys

import pytest

from tests.support import needs

pytestmark = pytest.mark.slow

NO_LOCALE = "env", "-u", "LANG", "-u", "LC_ALL", "-u", "LC_CTYPE"
CLIENT = "import gpuce; job = gpuce.Client().job(1); print(open(job.stdout_path).read(), end='')"


@pytest.fixture
def latin1(gpuce, folder):
    needs.programs("localedef")
    subprocess.run(["localedef", "-i", "en_US", "-f", "ISO-8859-1", folder / "latin"], check=True)
    gpuce.environ |= {"LOCPATH": str(folder), "LC_ALL": "latin", "PYTHONUTF8": "0"}
    probe = "import sys; print(sys.getfilesystemencoding())"
    assert gpuce.execute(sys.executable, "-c", probe).stdout == "iso8859-1\n"
    return gpuce


@pytest.mark.parametrize("name", ["résumé-日本", os.fsdecode(b"r\xe9sum\xe9")], ids=["utf-8", "latin-1"])
def test_in_a_latin1_locale_a_name_is_its_bytes(latin1, name):
    job = latin1.submit("--name", name, "--stdout", f"{name}.log", "--", "echo", "ran")
    assert latin1.output(job) == (latin1.folder / f"{name}.log").read_text() == "ran\n"
    assert latin1.execute(sys.executable, "-c", CLIENT).stdout == "ran\n"
    assert [one["id"] for one in latin1.json("ls", "--all", "--name", name)] == [job]
    assert latin1("run", "--", "echo", name).stdout == f"{name}\n"

    latin1.finish(job := latin1.submit("--output", name, "--", "touch", name))
    latin1("output", job, "--dir", "fetched")
    assert os.listdir(latin1.folder / "fetched") == [name]


@pytest.mark.parametrize("given", [[], ["LC_CTYPE=C"], ["LC_CTYPE=C.UTF-8"]])
def test_a_job_has_lc_ctype_only_as_its_submitter_had_it(gpuce, given):
    def command(*words):
        return gpuce.execute(*NO_LOCALE, *given, *gpuce.program, *words, "--", "env").stdout

    for seen in gpuce.output(int(command("submit"))), command("run"):
        assert [line for line in seen.splitlines() if line.startswith("LC_CTYPE=")] == given
