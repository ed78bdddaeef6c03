"""What a container is asked to be, with no runtime at hand."""

import pytest

from gpuce.devices import nvidia
from gpuce.model.device import Device
from gpuce.model.mounts import parse_mount
from gpuce.settings import Settings
from gpuce.shepherd.containers import paths
from gpuce.shepherd.containers.runtime import RUNTIMES, ContainerPlan, Mount, choose_runtime, load_runtime
from gpuce.shepherd.steps import Failure

SETTINGS = Settings().for_nodes["containers"]


def command_of(name, scratch, settings=SETTINGS, image="ubuntu:24.04", **variables):
    plan = ContainerPlan("gpuce-1", image, None, ["-x"], "/work", variables, [], (), (), str(scratch))
    return load_runtime(name, settings, {"PATH": "/submitter"}).command(plan)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("/a", ("/a", None, False)),
        ("ro", ("ro", None, False)),
        ("a:ro", ("a", None, True)),
        ("-a,b:/c:rw", ("-a,b", "/c", False)),
    ],
)
def test_mounts_are_read(text, parsed):
    assert parse_mount(text) == parsed


@pytest.mark.parametrize("text", ["", ":/a", "a:b", "a:", "a:/", "a:/b:z", "a:/b:ro:ro"])
def test_malformed_mounts_are_refused(text):
    with pytest.raises(ValueError, match=r"SRC|absolute"):
        parse_mount(text)


def test_a_mount_may_replace_the_working_folder_and_parents_come_first(tmp_path):
    (work := tmp_path / "work").mkdir()
    mounts = paths.job_mounts([".:ro", "~"], str(work), {"HOME": str(tmp_path)})
    assert mounts == [Mount(str(tmp_path), str(tmp_path)), Mount(str(work), str(work), True)]
    with pytest.raises(Failure, match="--cwd"):
        paths.job_mounts([], "/", {})


@pytest.mark.parametrize("name", RUNTIMES)
def test_values_stay_off_the_command_line_and_do_not_steer_the_runtime(name, tmp_path):
    command, environ = command_of(name, tmp_path, TOKEN="secret", KEY="secret\nsecret", PATH="/job")
    assert "secret" not in " ".join(command)
    assert environ["PATH"] == "/submitter"
    assert command[-3:] == ["--", "docker://" * (name == "apptainer") + "ubuntu:24.04", "-x"]


def test_the_submitters_variables_cannot_make_apptainer_show_every_card(tmp_path):
    plan = ContainerPlan("gpuce-1", "a.sif", None, [], "/work", {}, [], (), (), str(tmp_path))
    environ = {"APPTAINER_NV": "1", "SINGULARITY_ROCM": "1", "APPTAINER_CACHEDIR": "/cache"}
    assert load_runtime("apptainer", SETTINGS, environ).command(plan)[1] == {"APPTAINER_CACHEDIR": "/cache"}


def test_run_options_replace_the_defaults(tmp_path):
    settings = {**SETTINGS, "run_options": {"docker": ["--net", "none", "--user=0:0"]}}
    command, _ = command_of("docker", tmp_path, settings)
    assert [word for word in command if word.startswith(("--net", "--user"))] == ["--net", "--user=0:0"]


def test_the_runtime_is_the_first_installed_that_can_run_the_image(tmp_path):
    def chosen(image, **spec):
        return choose_runtime({"image": image, **spec}, SETTINGS, {"PATH": str(tmp_path)}).name

    with pytest.raises(Failure, match="cannot find podman or docker or apptainer"):
        chosen("ubuntu")
    for name in "docker", "apptainer":
        (tmp_path / name).touch(0o755)
    assert [chosen(image) for image in ("ubuntu", "docker://ubuntu")] == ["docker"] * 2
    assert [chosen(image) for image in ("a.sif", "./folder", "oras://a/b")] == ["apptainer"] * 3
    with pytest.raises(Failure, match="use --runtime apptainer"):
        chosen("a.sif", runtime="docker")


def test_cdi_is_used_only_if_every_device_is_described(tmp_path):
    spec = 'cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n- name: "0"\n- name: GPU-ab\n'
    (tmp_path / "nvidia.yaml").write_text(spec)
    folders = ["/no/such/folder", str(tmp_path)]
    assert paths.in_cdi_specs(["nvidia.com/gpu=GPU-ab", "nvidia.com/gpu=0"], folders)
    assert not paths.in_cdi_specs(["nvidia.com/gpu=GPU-ab", "nvidia.com/gpu=GPU-a"], folders)
    assert not paths.in_cdi_specs(["amd.com/gpu=0"], folders)


def test_a_mig_slice_comes_with_its_capability_files(tmp_path, monkeypatch):
    (minors := tmp_path / "mig-minors").write_text("config 1\ngpu1/gi2/access 156\ngpu1/gi2/ci0/access 157\n")
    monkeypatch.setattr(nvidia, "_MIG_MINORS", str(minors))
    part = Device("nvidia", 0, "MIG-a", solo=True, details={"minor": 1, "instance": [2, 0]})
    caps = "/dev/nvidia-caps/nvidia-cap"
    assert nvidia.Nvidia({}, {}).grant([part], [part]).nodes[2:] == (
        "/dev/nvidia1",
        f"{caps}156",
        f"{caps}157",
    )
