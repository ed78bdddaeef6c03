"""Against the real Podman, Docker and Apptainer, with stand-in cards."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import lab as labs
from tests.support import needs
from tests.support import system as systems
from tests.support.accelerators import OPENCL_CPUS, Sysfs, pocl
from tests.support.containers import BORROWED, OPENABLE, SETTINGS, Box
from tests.support.crashes import keepers, kill_together
from tests.support.jobs import lines

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def lab():
    with labs.running("containers") as started:
        yield started


@pytest.fixture
def make_box(lab, make_driver, standin):
    standin.resize(4)
    return lambda which, environ=standin.environ: Box(lab, make_driver, which, environ)


@pytest.fixture(params=["podman as root", "podman", "docker", "apptainer"])
def box(request, make_box):
    return make_box(request.param)


@pytest.fixture
def driver_folder(folder, nvml_library):
    """The stand-in, and beside it a libcuda that only holds its own name."""
    copy = shutil.copytree(nvml_library, folder / "driver")
    (copy / "libcuda.so.1").write_text("libcuda.so.1\n")
    return copy


def test_a_job_granted_gpus_2_and_3_sees_exactly_those(box, standin):
    standin.occupy(0)
    standin.occupy(1)
    script = (
        f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES $GPUCE_GPU_UUIDS; LD_PRELOAD=libnvidia-ml.so.1 dynamic 2>&1"
    )
    seen = box.gpuce.output(box.submit("--gpus", 2, script=script))
    assert seen.split() == ["/dev/nvidia2", "/dev/nvidia3", "0,1", ",".join(standin.uuids[2:])]
    assert box.gpuce.output(box.submit("--gpus", 0, "--isolate", script=f"{OPENABLE}; true")) == ""


def test_its_files_arguments_variables_and_streams_are_the_users(box):
    gpuce = box.gpuce
    work, data = gpuce.folder / 'odd, "name": é', gpuce.folder / "-data"
    for made in work, data:
        made.mkdir()
        made.chmod(0o777)
    (data / "input").write_text("mounted\n")
    values = {"PLAIN": " $(id) 'a' \"b\" `c` # \\", "LINES": "one\ntwo\n", "LONG": "x" * 70_000, "EMPTY": ""}
    script = """
        cat - /in/input; touch written; touch /in/more 2>/dev/null || echo read-only
        printf '<%s>' "$@" "$PLAIN" "$LINES" "$LONG" "${EMPTY-unset}" "${SECRET-unset}" "$OMP_NUM_THREADS"
        echo complaint >&2; exit 3
    """
    options = "--cwd", work, "--mount", "../-data:/in:ro", "--cpus", 1, *(f"--env={name}" for name in values)
    arguments = "$HOME *", "--rm", ""
    outer = {**values, "SECRET": "s", "APPTAINERENV_SECRET": "s", "OMP_NUM_THREADS": "9"}
    words = *box.options, *options, "--", "sh", "-c", script, "-", *arguments
    result = gpuce("run", *words, env=outer, input="typed\n", status=3)
    expected = "".join(f"<{text}>" for text in [*arguments, *values.values(), "unset", "1"])
    assert result.stdout == "typed\nmounted\nread-only\n" + expected
    assert "complaint\n" in result.stderr
    assert (work / "written").stat().st_uid == box.uid
    assert box.is_clear()


def test_it_leaves_a_result_and_says_that_it_is_done(box):
    gpuce = box.gpuce
    gpuce.write("vars", "OUT=$GPUCE_RESULT")
    script = (
        "echo '{\"n\": 1}' >$OUT.new && mv $OUT.new $GPUCE_RESULT && touch $GPUCE_DONE up && exec sleep 600"
    )
    job = box.start("--env-file", "vars", script=script)
    gpuce("cancel", job)
    assert gpuce.finish(job)["result"] == {"n": 1}
    (mark,) = gpuce.home.rglob("*.taken")
    assert '"done": true' in mark.read_text()
    (warning,) = gpuce.finish(box.submit(script="echo precious >$GPUCE_RESULT"))["warnings"]
    assert Path(warning.rpartition("the file is ")[2]).read_text() == "precious\n"
    assert box.is_clear()


def test_the_command_is_optional_and_follows_the_entry_point(box):
    gpuce = box.gpuce
    assert gpuce.output(gpuce.submit(*box.options)) == "its own command\n"
    assert gpuce.output(gpuce.submit(*box.options, "--entrypoint", "echo", "--", "-n", "a")) == "a"


def test_it_has_a_user_name_and_a_home_to_write_in(box):
    (temporary := box.gpuce.folder / "tmp").mkdir()
    temporary.chmod(0o777)
    script = "mkdir -p ~/.cache/a && echo $USER $LOGNAME && touch ~/.cache/a/b && chmod 500 ~/.cache/a"
    words = "run", *box.options, "--", "sh", "-c", f'[ "$HOME" != / ] && {script}'
    for _ in range(2):
        seen = box.gpuce(*words, env={"TMPDIR": str(temporary)}).stdout
        assert seen.split() == ["alice" if box.uid else "root"] * 2
    assert not list(temporary.glob("gpuce-*"))


def test_under_docker_the_job_may_choose_its_home_or_fill_it(make_box):
    box = make_box("docker")
    gpuce = box.gpuce
    gpuce.execute("sh", "-c", "mkdir kept; echo weights >kept/model")
    script = "cat ~/.cache/hub/model; mkdir ~/.cache/triton"
    assert gpuce.output(box.submit("--mount", "kept:/gpuce-home/.cache/hub", script=script)) == "weights\n"
    assert gpuce.output(box.submit("--mount", "kept:/gpuce-home", script="cat ~/model")) == "weights\n"
    named = "--env", "HOME=/tmp", "--env", "USER=trainer"
    assert gpuce.output(box.submit(*named, script="echo $HOME $USER")) == "/tmp trainer\n"


def test_triton_finds_the_driver_and_the_image_keeps_its_library_path(box, driver_folder):
    box.gpuce.environ["LD_LIBRARY_PATH"] = str(driver_folder)
    # Triton takes this folder if it is named, links with `-lcuda` from it, and loads libcuda.so.1.
    script = "cd $TRITON_LIBCUDA_PATH && cat libcuda.so libcuda.so.1 && echo $LD_LIBRARY_PATH"
    *found, path = box.gpuce.output(box.submit(script=script)).split()
    assert found == ["libcuda.so.1"] * 2 and "/opt/image/lib" in path.split(":")
    script = "echo ${TRITON_LIBCUDA_PATH-unset}"
    assert box.gpuce.output(box.submit("--env", "TRITON_LIBCUDA_PATH=/mine", script=script)) == "/mine\n"
    assert box.gpuce.output(box.submit("--gpus", 0, script=script)) == "unset\n"


def test_run_gives_it_the_terminal(box):
    ours, theirs = os.openpty()
    script = "test -t 0 && test -t 1 && touch up && read line && exit $line"
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with box.gpuce.start("run", *box.options, "--", "sh", "-c", script, **streams) as running:
        eventually(lambda: (box.gpuce.folder / "up").exists() or running.poll() is not None)
        os.write(ours, b"7\n")
    os.close(ours)
    os.close(theirs)
    assert running.returncode == 7


def test_signals_arrive_once_and_nothing_is_left(box):
    gpuce = box.gpuce
    shown = gpuce.finish(box.submit(script="setsid sleep 600 >/dev/null 2>&1 & kill -SEGV $$"))
    assert (shown["signal"], shown["exit_code"]) == (signal.SIGSEGV, None)
    assert box.is_clear()

    job = box.start("--grace", "2s", script="trap 'echo TERM' TERM; touch up; while :; do :; done")
    eventually(lambda: len(box.processes()) == (1 if box.runtime == "apptainer" else 2))
    (program,) = [one for one in box.processes() if one.cmdline()[1] == "-c"]  # Any other is its keeper.
    eventually(lambda: program.cpu_times().user > 0.3)
    gpuce("suspend", job)
    eventually(lambda: program.status() == psutil.STATUS_STOPPED)
    gpuce("resume", job)
    eventually(lambda: program.status() != psutil.STATUS_STOPPED)
    gpuce("cancel", job)
    assert gpuce.reach(job, "cancelled")["usage"]["cpu_seconds"] > 0.3
    assert gpuce("logs", job).stdout == "TERM\n"
    assert box.is_clear()

    assert (
        gpuce.finish(box.submit("--time", "1s", "--grace", "1s", script="sleep 600"))["reason_code"]
        == "timeout"
    )
    assert box.is_clear()


@pytest.mark.parametrize("which", ["podman", "docker"])
def test_a_job_that_is_stopped_while_its_container_is_made_leaves_none(make_box, which):
    box = make_box(which)
    limits = 0.05, 0.1, 0.2, 0.4, 0.8
    jobs = [box.submit("--time", f"{limit}s", "--grace", "1s", script="sleep 600") for limit in limits]
    assert {box.gpuce.finish(job)["reason_code"] for job in jobs} == {"timeout"}
    assert box.is_clear()


def test_no_container_outlives_its_shepherd(box):
    gpuce = box.gpuce
    stubborn = "trap '' TERM; touch up; exec env -i sleep 600"
    job = box.start("--grace", "1s")
    shepherd, _ = keepers(gpuce)
    gpuce("daemon", "stop")
    shepherd.kill()
    eventually(box.is_clear)
    assert gpuce.finish(job)["state"] == "lost"

    job = box.start("--grace", "1s", script=stubborn)
    shepherd, guardians = keepers(gpuce)
    kill_together(*guardians, shepherd)
    assert gpuce.finish(job)["state"] == "lost"
    assert box.is_clear()


@pytest.mark.parametrize("which", ["podman as root", "podman", "docker"])
def test_cdi_is_used_where_the_runtime_has_it(lab, make_box, standin, which):
    box = make_box(which)
    edits = [{"deviceNodes": [{"path": f"/dev/nvidia{n}"}], "env": ["BY=cdi"]} for n in range(4)]
    devices = [{"name": uuid, "containerEdits": edit} for uuid, edit in zip(standin.uuids, edits)]
    spec = box.gpuce.write(
        "cdi", json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    )
    lab.admin("install", "-D", spec, "/run/cdi/nvidia.json")
    standin.occupy(0)
    seen = box.gpuce.output(box.submit(script=f"{OPENABLE}; echo ${{BY-files}}"))
    assert seen.split() == ["/dev/nvidia1", "files" if which == "docker" else "cdi"]


@pytest.fixture(scope="module")
def windows_driver(lab):
    """Laid out as WSL2 lays it out. Each file holds its own name."""
    script = """
        mkdir over; mount -t tmpfs tmpfs over; cd over; mkdir -p work upper/wsl/lib upper/wsl/drivers/nv.inf
        for name in lib/libcuda.so.1 lib/libdxcore.so lib/libnvidia-ml.so.1 lib/nvidia-smi drivers/nv.inf/libcuda.so.1.1
        do echo $name >upper/wsl/$name; done
        mount -t overlay -o lowerdir=/usr/lib,upperdir=$PWD/upper,workdir=$PWD/work overlay /usr/lib
    """
    lab.admin("env", "-C", lab.folder, "sh", "-ec", script)


@pytest.fixture
def wsl(lab, windows_driver, make_box, standin):
    standin.use_wsl()
    lab.admin("mknod", "-m", 666, "/dev/dxg", "c", 60, 99)
    yield
    lab.admin("rm", "-f", "/dev/dxg", "/run/cdi/wsl.json")


DXG = "cat /dev/dxg 2>&1 | grep -q 'No such device' && echo dxg"


def test_under_wsl2_it_gets_the_one_node_and_windows_driver(wsl, box, standin):
    standin.occupy(0)
    script = f"""
        {OPENABLE}; {DXG}; echo $CUDA_VISIBLE_DEVICES
        cd $TRITON_LIBCUDA_PATH; cat libcuda.so.1 libdxcore.so libnvidia-ml.so.1 /usr/bin/nvidia-smi
        cat /usr/lib/wsl/lib/libdxcore.so /usr/lib/wsl/drivers/*/*
    """
    node, mask, *files = box.gpuce.output(box.submit(script=script)).split()
    assert (node, mask) == ("dxg", "1")
    assert files[:4] == ["lib/libcuda.so.1", "lib/libdxcore.so", "lib/libnvidia-ml.so.1", "lib/nvidia-smi"]
    assert files[4:] == ["lib/libdxcore.so", "drivers/nv.inf/libcuda.so.1.1"]
    assert box.gpuce.output(box.submit("--gpus", 0, script=f"{DXG}; true")) == ""


def test_under_wsl2_cdi_gives_all_cards_and_the_mask_chooses(wsl, lab, make_box, standin):
    box = make_box("podman")
    device = {"name": "all", "containerEdits": {"deviceNodes": [{"path": "/dev/dxg"}], "env": ["BY=cdi"]}}
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]}
    lab.admin("install", "-D", box.gpuce.write("cdi", json.dumps(spec)), "/run/cdi/wsl.json")
    standin.occupy(0)
    seen = box.gpuce.output(box.submit("--gpus", 2, script=f"{DXG}; echo $BY $CUDA_VISIBLE_DEVICES"))
    assert seen.split() == ["dxg", "cdi", "1,2"]


def test_under_wsl2_isolation_hides_all_cards_or_says_that_it_hid_none(wsl, lab, make_driver, standin):
    gpuce = make_driver(standin.environ, lab.user)
    script = f"{DXG}; echo $CUDA_VISIBLE_DEVICES"
    for gpus, warned in (0, False), (1, True), (4, False):
        job = gpuce.submit("--isolate", "--gpus", gpus, "--", "busybox", "sh", "-c", script)
        assert gpuce.output(job).split() == (["dxg", ",".join("0123"[:gpus])] if gpus else [])
        assert ("not isolated" in str(gpuce.show(job)["warnings"])) == warned


def test_nvidia_smi_comes_along_from_beside_the_drivers_libraries(make_box, driver_folder):
    # As in /usr/local/nvidia, where Kubernetes on Google's cloud puts the driver.
    (driver_folder.parent / "bin").mkdir()
    (driver_folder.parent / "bin/nvidia-smi").write_text("the host's\n")
    box = make_box("podman")
    box.gpuce.environ["LD_LIBRARY_PATH"] = str(driver_folder)
    assert box.gpuce.output(box.submit(script="cat /usr/bin/nvidia-smi")) == "the host's\n"


def test_what_is_missing_is_named_with_its_remedy(make_box, standin):
    box = make_box("docker")
    gpuce = box.gpuce

    def reason(*options, **more):
        shown = gpuce.finish(gpuce.submit(*options, "--", "touch", "ran", **more))
        assert shown["reason_code"] == "not_started" and not (gpuce.folder / "ran").exists(), shown
        return shown["reason"]

    for runtime in "docker", "podman":
        assert f"`{runtime} pull`" in reason("--runtime", runtime, "--image", "localhost/absent")
    assert "cannot open or fetch" in reason("--image", gpuce.write("broken.sif", "not an image"))
    stopped = {"DOCKER_HOST": f"unix://{gpuce.folder}/stopped.sock"}
    assert "docker does not work for this user" in reason(*box.options, env=stopped)
    standin.gpus[0]["minor"] = 9
    standin.gpus[0]["uuid"] += "0"
    standin.save()
    gpuce("gpus")
    assert "/dev/nvidia9, which is missing" in reason(*box.options)
    assert box.is_clear()

    assert "there is no image" in gpuce.refusal("submit", "--image", "absent.sif")
    assert "to mount; create it" in gpuce.refusal("submit", *box.options, "--mount", "absent")
    assert "not an image's name" in gpuce.refusal("submit", "--image=--privileged")
    gpuce.configure('[containers]\ndocker = ["/opt/docker"]')
    assert "cannot find /opt/docker" in gpuce.refusal("submit", *box.options)
    assert "cannot find /opt/docker" in gpuce("submit", "--dry-run", *box.options).stderr
    assert "correct [containers] docker" in gpuce("doctor", status=1).stdout


def test_a_sif_file_chooses_apptainer_and_keeps_its_exit_status(lab, make_box):
    gpuce = make_box("apptainer").gpuce
    shown = gpuce.finish(gpuce.submit("--image", lab.folder / "box.sif", "--", "sh", "-c", "exit 255"))
    assert (shown["reason_code"], shown["exit_code"]) == ("exit_code", 255)


def test_an_apptainer_image_with_no_runscript_runs_the_command(lab, make_box):
    gpuce = make_box("apptainer").gpuce
    gpuce.execute("apptainer", "build", "--sandbox", "bare", lab.folder / "box")
    assert gpuce("run", "--image", "./bare", "--", "echo", "ran").stdout == "ran\n"
    assert "give a command" in gpuce("run", "--image", "./bare", status=127).stderr


def test_an_amd_card_is_given_as_its_files(make_box, folder):
    box = make_box("podman", Sysfs(folder, "kfd-mi210x8").environ)
    box.gpuce("drain", 0)
    script = f"{OPENABLE}; echo $HIP_VISIBLE_DEVICES"
    kfd, render, number = box.gpuce.output(box.submit(script=script)).split()
    assert (kfd, number) == ("/dev/kfd", "0") and render.startswith("/dev/dri/renderD")


@pytest.mark.parametrize("which", ["podman", "docker", "apptainer"])
def test_the_opencl_example_runs_unchanged(make_box, which):
    box = make_box(which, pocl(3))
    box.configure(OPENCL_CPUS)
    shutil.copytree(Path(__file__).parents[2] / "examples/opencl", box.gpuce.folder, dirs_exist_ok=True)
    box.gpuce.folder.chmod(0o777)
    output = box.gpuce.output(box.gpuce.submit(*box.options, *BORROWED, "--gpus", 2, "job.toml"))
    assert output.count("values are correct") == 2
    assert box.gpuce.output(box.submit(script="echo ${OCL_ICD_VENDORS-unset}")) == "unset\n"


@pytest.mark.parametrize("way", ["cgroup v1", "cgroup v2", "mounts as root", "mounts"])
def test_isolation_denies_the_other_devices(lab, make_driver, standin, way):
    hidden = {"cgroup v2": "/sys/fs/cgroup/devices", "mounts as root": "/sys/fs/cgroup"}.get(way, "/nothing")
    script = f'[ ! -d {hidden} ] || mount -t tmpfs -o ro tmpfs {hidden}; exec "$@"'
    as_root = [*lab.root, "unshare", "--mount", "sh", "-ec", script, "-"]
    gpuce = make_driver(standin.environ, lab.user if way == "mounts" else as_root)
    standin.resize(4)
    standin.occupy(0)
    assert len(gpuce("run", "--", "busybox", "sh", "-c", OPENABLE).stdout.split()) == 13

    script = f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES $(id -u); cat /dev/nvidia0; true"
    result = gpuce("run", "--isolate", "--gpus", 2, "--", "busybox", "sh", "-c", script)
    user = labs.ALICE if way == "mounts" else 0
    assert result.stdout.split() == ["/dev/nvidia1", "/dev/nvidia2", "0,1", str(user)]
    assert ("No such file" if "mounts" in way else "Operation not permitted") in result.stderr
    assert lab.admin("find", "/sys/fs/cgroup", "-mindepth", 2, "-name", "gpuce-*") == ""


def test_to_a_user_the_other_cards_are_absent_and_the_rest_of_dev_works(lab, make_driver, folder):
    # As on most hosts, where ptmx is a device and no link.
    script = """
        mount -t tmpfs -o mode=755 tmpfs /mnt
        cp -a /dev/null /dev/full /dev/urandom /dev/stdout /dev/kfd /dev/dri /dev/nvidia0 /mnt
        mknod -m 666 /mnt/ptmx c 5 2; mkdir /mnt/pts /mnt/shm; ln -s dri/renderD135 /mnt/link
        mount -t devpts devpts /mnt/pts; mount --bind /dev/shm /mnt/shm; mount --move /mnt /dev
        exec setpriv --reuid 4242 --regid 4242 --clear-groups "$@"
    """
    prefix = [*lab.root, "unshare", "--mount", "sh", "-ec", script, "-"]
    gpuce = make_driver(Sysfs(folder, "kfd-mi210x8").environ, prefix)
    program = """if True:
        import glob, os
        print(*glob.glob("/dev/dri/*"), *glob.glob("/dev/nvidia*"), os.path.exists("/dev/link"))
        print(os.ttyname(os.openpty()[1]), len(os.listdir("/dev/shm")), os.access("/dev", os.W_OK))
        paths = [f"{at}/{name}" for at, _, names in os.walk("/dev") for name in names if name != "link"]
        devices = {os.stat(path).st_rdev for path in paths}
        print(sum(os.major(device) == 60 for device in devices), file=open("/dev/stdout", "a"))
    """
    lab.admin("touch", "/dev/shm/from-outside")
    seen = gpuce.output(gpuce.submit("--isolate", "--", sys.executable, "-uc", program))
    lab.admin("rm", "/dev/shm/from-outside")
    cards, terminal, reachable = map(str.split, seen.splitlines())
    assert cards == ["/dev/dri/renderD128", "False"]
    assert terminal[0].endswith("/pts/0") and int(terminal[1]) > 0 and terminal[2] == "False"
    assert reachable == ["2"], "only /dev/kfd and its own card, by any path"


def test_isolation_is_refused_where_it_cannot_be_had(lab, make_driver, standin):
    script = 'echo 1 >/proc/sys/user/max_user_namespaces; exec unshare --map-user=7 --map-group=7 "$@"'
    gpuce = make_driver(standin.environ, [*lab.user, "unshare", "--map-root-user", "sh", "-ec", script, "-"])
    assert "unprivileged user namespaces" in gpuce.refusal("submit", "--isolate", "--", "true")


@pytest.mark.parametrize("which", ["podman as root", "podman", "docker"])
def test_a_second_job_joins_one_that_shares_from_a_container(lab, make_box, make_driver, standin, which):
    standin.resize(1)
    box = make_box(which)
    sharing = "--share", "--gpu-mem", "10G"
    box.start(*sharing, script="echo $$ > pid; touch up; exec sleep 600")
    standin.occupy(0, pid=int((box.gpuce.folder / "pid").read_text()))
    for gpuce in box.gpuce, make_driver(standin.environ, [*lab.root, *needs.as_user(4244)]):
        assert gpuce.output(gpuce.submit(*sharing, "--", "echo", "joined")) == "joined\n"


def test_a_wrapped_trainer_is_warned_and_saves_before_its_container_ends(box):
    gpuce = box.gpuce
    shutil.copy(Path(__file__).parents[1] / "support/trainer.py", gpuce.folder)
    script = "python3 trainer.py SIGUSR1 SIGTERM; echo next >> course"
    limits = "--time", "1h", "--signal", "USR1@3590s", "--grace", "1h"
    job = box.submit(*BORROWED, "--gpus", 0, *limits, script=script)
    lines(gpuce, "course", 2)
    gpuce("cancel", job)
    assert gpuce.reach(job, "cancelled")["warnings"] == []
    assert lines(gpuce, "course") == ["up", "saved on SIGUSR1", "saved on SIGTERM"]
    assert box.is_clear()


def test_a_script_whose_last_act_is_to_start_its_work_fails(box):
    gpuce = box.gpuce
    gpuce.write("run.sh", "#!/bin/sh\nsleep 600 &\n").chmod(0o755)
    for words in (
        ("--", "sh", "run.sh"),
        ("--", "./run.sh"),
        ("--entrypoint", "sh", "--", "run.sh"),
        (*BORROWED, "--gpus", 0, "--", "bash", "run.sh"),
        ("--commands", gpuce.write("lines", "./run.sh\n")),
    ):
        shown = gpuce.finish(gpuce.submit(*box.options, *words))
        assert (shown["reason_code"], shown["exit_code"]) == ("left_running", 0), words
        assert "sleep" in shown["reason"] and shown["warnings"] == []
    assert box.is_clear()


def test_its_helpers_are_ended_and_named_and_fail_nothing(box):
    gpuce = box.gpuce
    for script, left in (
        ("setsid sleep 600 &", "sleep"),
        ("trap '' TERM; sleep 600 & sleep 1.2", "grace of 1s: sleep"),
        ("while :; do sleep 4; done & sleep 4.2; kill $!", "sleep"),
    ):
        shown = gpuce.finish(box.submit("--grace", "1s", script=script))
        assert (shown["state"], shown["exit_code"]) == ("succeeded", 0), script
        assert left in shown["warnings"][-1]
    assert gpuce.output(box.submit(script="(sleep 0.4; echo late) &")) == "late\n"
    assert box.is_clear()


@pytest.mark.parametrize("which", ["podman", "docker"])
def test_a_kept_script_ends_as_it_would_alone(make_box, which):
    box = make_box(which)
    for shell in ["sh"], ["bash"]:
        run = "run", *box.options, *BORROWED, "--gpus", 0, "--"
        facts = "-c", "grep SigIgn /proc/self/status; ls /proc/self/fd; env | cut -d= -f1 | sort"
        # Behind `env`, the shell gets no keeper.
        assert box.gpuce(*run, *shell, *facts).stdout == box.gpuce(*run, "env", *shell, *facts).stdout
        assert "Killed" not in box.gpuce(*run, *shell, "-c", "kill -KILL $$", status=137).stderr
        box.gpuce(*run, *shell, "-c", "trap 'exit 0' TERM; kill 0; exit 1")


@pytest.mark.parametrize("which", ["podman", "docker"])
def test_an_images_entry_point_works_as_it_would_without_a_keeper(lab, make_box, which):
    box = make_box(which)
    gpuce = box.gpuce
    gpuce.write("entry", '#!/bin/sh\nsleep 600 &\necho entered\nexec "$@"\n').chmod(0o755)
    gpuce.write("run.sh", "#!/bin/sh\necho ran\n").chmod(0o755)

    def submit(entry_point, *command):
        changes = "--change", f'ENTRYPOINT ["{entry_point}"]', "--change", "ENV PATH=/bin"
        gpuce.execute(which, "import", *changes, lab.folder / "box.tar", "localhost/entered")
        return gpuce.submit("--runtime", which, "--image", "localhost/entered", "--", *command)

    assert gpuce.output(submit("sh", "./run.sh")) == "ran\n"
    assert gpuce.output(submit("./entry", "sh", "run.sh")) == "entered\nran\n"
    # With the same words as the entry point's own `sleep`, it could be taken for that helper's next one.
    assert gpuce.finish(submit("./entry", "sh", "-c", "sleep 700 &"))["reason_code"] == "left_running"


@pytest.mark.parametrize("which", ["podman", "docker"])
def test_a_script_with_processes_of_its_own_is_the_first_of_them(make_box, which):
    box = make_box(which)
    own_processes = "--pid=private" if which == "podman" else "--pid="
    box.gpuce.configure(f'[containers.run_options]\n{which} = ["--pull=never", "{own_processes}"]')
    assert box.gpuce.output(box.submit(script="echo $$")) == "1\n"


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize("which", ["podman as root", "docker"])
def test_ctrl_c_reaches_a_kept_script_once(make_box, which, redirected):
    gpuce = (box := make_box(which)).gpuce
    ours, theirs = os.openpty()
    script = "trap 'echo INT >> course' INT; echo up > course; until [ -e gate ]; do sleep 0.1; done; exit 7"
    streams = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.DEVNULL if redirected else theirs}
    words = "run", *box.options, "--", "sh", "-c", script
    with gpuce.spawn("setsid", "--wait", "--ctty", *gpuce.program, *words, **streams) as running:
        lines(gpuce, "course")
        os.write(ours, b"\x03")
        lines(gpuce, "course", 2)
        gpuce.write("gate", "")
    os.close(ours)
    os.close(theirs)
    assert (running.returncode, lines(gpuce, "course")) == (7, ["up", "INT"])


@pytest.mark.parametrize("runtime", ["podman", "docker", "apptainer"])
def test_under_the_system_daemon_a_container_has_its_cards_and_its_memory_limit(
    lab, folder, standin, runtime
):
    standin.resize(4)
    standin.occupy(0)
    with systems.running(folder, SETTINGS, standin.environ, lab.root) as system:
        alice = system.lab_user(lab)
        image = lab.folder / "box.dir" if runtime == "apptainer" else "localhost/box"

        def submit(*options, script):
            return alice.submit("--runtime", runtime, "--image", image, *options, "--", "sh", "-c", script)

        hog = "dd if=/dev/zero of=/dev/null count=1 bs="
        job = submit("--mem", "200M", script=f"{OPENABLE}; echo $CUDA_VISIBLE_DEVICES; {hog}50M 2>/dev/null")
        assert alice.output(job).split() == ["/dev/nvidia1", "0"]
        assert alice.finish(submit("--mem", "200M", script=f"{hog}500M"))["reason_code"] == "oom"

        job = submit("--grace", "1s", script="touch up; trap '' TERM; exec sleep 900")
        eventually((alice.folder / "up").exists)
        (shepherd,) = [one for one in system.processes() if one.name() == "gpuce-shepherd" and one.children()]
        shepherd.kill()
        assert alice.finish(job)["state"] == "lost"
        here = [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == str(alice.folder)]
        assert not here


def test_under_the_system_daemon_the_end_of_one_podman_job_does_not_spoil_another(lab, folder, standin):
    """The first starts the process that keeps the user's namespace, which is ended with that job."""
    standin.resize(4)
    with systems.running(folder, SETTINGS, standin.environ, lab.root) as system:
        alice, jobs = system.lab_user(lab), []
        alice.execute("podman", "system", "migrate")
        for name in "first", "second", "third":
            script = f"touch {name}; until [ -e end-{name} ]; do sleep 0.1; done; echo whole"
            jobs.append(
                alice.submit("--runtime", "podman", "--image", "localhost/box", "--", "sh", "-c", script)
            )
            eventually((alice.folder / name).exists)
        alice.write("end-first", "")
        assert alice.output(jobs[0]) == "whole\n"
        alice("cancel", jobs[1])
        assert alice.finish(jobs[1])["warnings"] == []
        alice.write("end-third", "")
        assert alice.output(jobs[2]) == "whole\n"
        assert alice.execute("podman", "ps", "-aq").stdout == ""
        alice.execute("podman", "system", "migrate")  # It ends what that listing started.
    # Otherwise the next test would start one, and be blamed for leaving it.
    subprocess.run([*lab.user, "podman", "unshare", "true"], check=True)


def test_a_copied_script_runs_in_the_container(box):
    script = box.gpuce.write(
        "job.sbatch", f"#!/bin/sh\n#SBATCH -J fit -G 2\n{OPENABLE}; echo $SLURM_JOB_NAME $1"
    )
    job = box.gpuce.submit(*box.options, script, "arg")
    assert box.gpuce.output(job).split() == ["/dev/nvidia0", "/dev/nvidia1", "fit", "arg"]
