"""What would run the live files in spite of a snapshot."""

import pytest

from gpuce.workspace.bypasses import BypassFinder
from tests.support.projects import committed, write

PACKAGES = "env/lib/python3.12/site-packages"


@pytest.fixture
def project(tmp_path):
    made = committed(
        tmp_path / "my project", {".gitignore": "data\nlocal.py", "src/net/a.py": "", "run.py": ""}
    )
    return write(made, {"data/set": "", "local.py": ""})


@pytest.fixture
def finder(project, frozen):
    return BypassFinder(str(project), frozen(project).files, str(project))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("__editable__.net-1.pth", "{}/src\n"),
        ("easy-install.pth", "import sys\n/other\n../../../../my project/src\n"),
        ("net.egg-link", "{}/src\n../"),
        ("__editable___net_1_finder.py", "MAPPING: dict[str, str] = {{'net': '{}/src/net'}}\n"),
        ("_editable_impl_net.py", "F.map_module('net', '{}/src/net/__init__.py')"),
    ],
)
def test_each_kind_of_editable_install_is_found(tmp_path, project, finder, name, text):
    write(tmp_path, {f"{PACKAGES}/{name}": text.format(project), "env/bin/python": ""})
    (tmp_path / "env/bin/python").chmod(0o755)
    for program, path in ("python", f"{tmp_path}/env/bin"), ("../env/bin/python", "/nowhere"):
        (warning,) = finder.in_installs(program, {"PATH": path})
        assert name in warning and "--env PYTHONPATH=src " in warning
    assert not finder.in_installs("python", {"PATH": f"{tmp_path}/env/bin", "PYTHONPATH": "./src"})
    assert not finder.in_installs("python", {"PATH": "/nowhere"})


def test_an_install_of_something_else_is_no_matter(tmp_path, project, finder):
    write(tmp_path, {f"{PACKAGES}/a.pth": f"{project}2/src\n{project}/data\n\0\n"})
    assert not finder.in_installs("python", {"VIRTUAL_ENV": f"{tmp_path}/env"})


def test_uv_is_warned_of_where_it_would_install_the_copy(project, finder):
    assert not finder.in_uv("uv run train.py", {})
    write(project, {".venv/lib/python3.12/site-packages/net.pth": f"{project}/src"})
    assert "--no-sync" in finder.in_uv("uv run train.py", {})[0]
    assert not finder.in_uv("uv run --no-sync train.py", {}) and not finder.in_uv("python train.py", {})


def test_only_paths_of_frozen_files_are_warned_of(project, finder):
    harmless = [
        f"{project}/data/set",
        f"--out={project}/new",
        f"{project}2/run.py",
        f"/mnt{project}",
        "run.py",
    ]
    assert not finder.in_texts({"the command": harmless})
    for text in f"{project}/run.py", f"/lib:{project}/src/:/usr", f"cd '{project}' && make":
        (warning,) = finder.in_texts({"PYTHONPATH": [text]})
        assert f"PYTHONPATH names {project}" in warning


def test_a_script_that_git_ignores_is_warned_of(finder):
    assert not finder.in_command(["python", "run.py", "data/set", "absent.py"])
    assert "ignores local.py" in finder.in_command(["python", "local.py"])[0]
