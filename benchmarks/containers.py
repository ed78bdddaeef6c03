"""What a container costs: start-up and OpenCL kernel time, native and under each runtime, in one run.

    python benchmarks/containers.py podman=IMAGE apptainer=FILE.sif    # on your own cards
    python benchmarks/containers.py                                    # as root: PoCL, in the tests' lab

An image needs /bin/true, and for the kernel `python3` with pyopencl. Options that this script does not know,
such as --gpu-model=a100, go to each job.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

from gpuce.home import user_settings_file
from gpuce.settings import Settings, convert, read_tables
from gpuce.shepherd.containers.runtime import Mount, Plan, load_runtime
from gpuce.testing.driver import Driver

ROW = "{:10}" + " {:>12}" * 5
KERNEL = '''
import statistics, pyopencl as cl
context = cl.Context([next(device for platform in cl.get_platforms() for device in platform.get_devices())])
queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
kernel = cl.Program(context, """__kernel void spin(__global float *out) {
    float x = get_global_id(0);
    for (int i = 0; i < 400; i++) x = x * 0.999f + 1;
    out[get_global_id(0)] = x;
}""").build().spin
out = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4 << 14)
events = [kernel(queue, (1 << 14,), None, out) for _ in range(12)]
queue.finish()
print(statistics.median(event.profile.end - event.profile.start for event in events[1:]) / 1e9)
'''


def alone(gpuce, name, image):
    """The runtime's own time for the container that gpuce would ask of it, less its devices."""
    settings = convert(read_tables(gpuce.environ["GPUCE_CONFIG"]), Settings).for_nodes["containers"]
    with tempfile.TemporaryDirectory() as scratch:
        cwd = str(gpuce.folder)
        plan = Plan(
            f"bench-{os.getpid()}", image, "/bin/true", [], cwd, {}, [Mount(cwd, cwd)], (), (), scratch
        )
        command, environ = load_runtime(name, settings, os.environ).command(plan)
        started = time.monotonic()
        subprocess.run(command, env=environ, check=True, capture_output=True)
        return time.monotonic() - started


def as_a_job(gpuce, *words):
    """The time from a job's start to its end."""
    job = gpuce.show(gpuce.submit("--wait", *words))
    return (
        datetime.fromisoformat(job["ended_at"]) - datetime.fromisoformat(job["started_at"])
    ).total_seconds()


def measure(gpuce, images, options, starts):
    unmounted = [option for option in options if not option.startswith("--mount=")]
    native = float(gpuce("run", *unmounted, "--", "python3", "-c", KERNEL).stdout)
    job = median(as_a_job(gpuce, *unmounted, "--", "true") for _ in range(starts))
    print("On", gpuce.json("gpus")[0]["model"], "(times in ms)")
    print(ROW.format("", "start alone", "as a job", "gpuce adds", "kernel", "to native"))
    print(ROW.format("native", "", f"{job * 1e3:.0f}", "", f"{native * 1e3:.2f}", ""), flush=True)
    for name, image in images.items():
        where = "--runtime", name, "--image", image
        kernel = float(gpuce("run", *where, *options, "--entrypoint=python3", "--", "-c", KERNEL).stdout)
        # In turns, so that other load on the machine falls on both alike.
        pairs = [
            (alone(gpuce, name, image), as_a_job(gpuce, *where, *unmounted, "--entrypoint=/bin/true"))
            for _ in range(starts)
        ]
        times = [*map(median, zip(*pairs, strict=True)), median(job - own for own, job in pairs)]
        cells = [*(f"{one * 1e3:.0f}" for one in times), f"{kernel * 1e3:.2f}", f"{kernel / native:.2f}x"]
        print(ROW.format(name, *cells), flush=True)


def in_the_lab(starts):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.support import accelerators, containers, lab

    os.environ["GPUCE_TEST_LAB"] = "1"
    with lab.running("containers") as running:
        settings = running.folder / "config.toml"
        settings.write_text(containers.SETTINGS.replace("--unsquash", "--userns") + accelerators.OPENCL_CPUS)
        variables = [f"{name}={value}" for name, value in accelerators.pocl(1).items()]
        images = "podman=localhost/box", "docker=localhost/box", f"apptainer={running.folder}/box.dir"
        command = (
            sys.executable,
            os.path.abspath(__file__),
            f"--starts={starts}",
            *images,
            *containers.BORROWED,
            # A container inherits no variables, and its kernel would get more threads than the native one.
            "--env=POCL_MAX_PTHREAD_COUNT",
        )
        return subprocess.call([*running.root, "env", f"GPUCE_CONFIG={settings}", *variables, *command])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", nargs="*", metavar="RUNTIME=IMAGE")
    parser.add_argument("--starts", type=int, default=5, help="how many starts are timed under each runtime")
    parsed, options = parser.parse_known_args()
    if not parsed.images:
        sys.exit(in_the_lab(parsed.starts))
    images = dict(word.split("=", 1) for word in parsed.images)
    images = {
        name: os.path.abspath(image) if os.path.exists(image) else image for name, image in images.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        gpuce = Driver(Path(folder))
        if os.path.exists(settings := user_settings_file(os.environ)):
            gpuce.environ["GPUCE_CONFIG"] = settings
        try:
            measure(gpuce, images, options, parsed.starts)
        finally:
            gpuce.close()


if __name__ == "__main__":
    main()
