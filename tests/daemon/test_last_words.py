"""What is made of the end of a log. The messages have the wording of the libraries' own."""

import pytest

from gpuce.daemon.failures.grouping import pattern_of
from gpuce.daemon.failures.lastwords import last_words
from gpuce.formats.logtext import plain_lines
from tests.support.failures import CROWDED, NEW_TORCH, TORCHRUN, TRACEBACK

GIB = 1 << 30


def said(stderr, stdout=""):
    return last_words(stdout.encode(), stderr.encode())


def test_a_log_becomes_what_a_terminal_would_show():
    log = b"\x1b[1;31mred\x1b[0m\r\n 10%\r 90%\r\n1/3\b\b\b3/3\n\x1b]0;title\x07a\tb\x00\xc2\x9b\xe2\x80\xae\xff\n"
    assert plain_lines(log) == ["red", " 90%", "3/3", "a       b\ufffd"]
    assert plain_lines(b"x" * 100_000) == ["x" * 2000 + "..."]


def test_the_tail_is_bounded():
    assert said("".join(f"{n}\n" for n in range(1000))).tail.split() == list(map(str, range(980, 1000)))
    assert 2000 <= len(said(("x" * 3000 + "\n") * 30, "y" * 3000).tail) <= 4000


def test_the_log_that_tells_why_comes_last():
    words = said("a warning\n", "epoch 1\nFATAL: no such dataset\n")
    assert (words.tail, words.cause) == (
        "a warning\nepoch 1\nFATAL: no such dataset",
        "FATAL: no such dataset",
    )
    assert said(f"{TRACEBACK}KeyError: 'lr'\nwandb: Synced\n", "error rate 0.3\n").cause == "KeyError: 'lr'"


@pytest.mark.parametrize(
    ("message", "needed", "capacity"),
    [
        (NEW_TORCH, 41, 39.39),
        (NEW_TORCH.replace("CUDA", "HIP").replace("capacity", "capacty"), 41, 39.39),
        (
            "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 15.78 GiB total capacity; "
            "13.10 GiB already allocated; 512.00 MiB free; 14.00 GiB reserved in total by PyTorch)",
            16,
            15.78,
        ),
        (
            "RuntimeError: CUDA out of memory. Tried to allocate 3.00 GiB (GPU 0; 31.72 GiB total capacity; "
            "26.00 GiB already allocated; 2.66 GiB free; 2.00 GiB cached)",
            31,
            31.72,
        ),
        (
            "RuntimeError: CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
            0,
            0,
        ),
        ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", 0, 0),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", 0, 0),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", 0, 0),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", 0, 0),
        (
            "tensorflow.python.framework.errors_impl.ResourceExhaustedError: Graph execution error:\n"
            + '    File "keras/engine/training.py", line 1, in fit\n' * 100
            + "OOM when allocating tensor with shape[32,64] and type float on "
            "/job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc\n\t [[{{node conv}}]]\nHint: more",
            0,
            0,
        ),
        (
            "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.50GiB.",
            1.5,
            0,
        ),
        (
            "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2147483648 bytes.",
            2,
            0,
        ),
        (
            "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,073,741,824 bytes "
            "(allocated so far: 2,147,483,648 bytes).",
            3,
            0,
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_lack_of_gpu_memory_is_recognised_with_its_sizes(message, needed, capacity):
    words = said(TRACEBACK + message + "\n")
    shortage = words.gpu_shortage
    assert (shortage.needed / GIB, shortage.capacity / GIB) == pytest.approx((needed, capacity))
    assert not (shortage.taken_by_others or shortage.own_limit or words.lacked_host_memory)


@pytest.mark.parametrize(
    "message",
    [
        "MemoryError",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory",
        "ResourceExhaustedError: OOM when allocating tensor with shape[9] on /job:localhost/device:CPU:0",
    ],
)
def test_the_hosts_memory_is_not_taken_for_the_gpus(message):
    words = said(TRACEBACK + message)
    assert words.lacked_host_memory and words.gpu_shortage is None


def test_a_lack_of_memory_that_the_program_survived_is_not_its_cause():
    caught = f"{NEW_TORCH}\ntrying a smaller batch\n{TRACEBACK}KeyError: 'lr'\n"
    assert said(caught).gpu_shortage is None
    chained = caught.replace(
        "trying a smaller batch", "During handling of the above exception, another occurred:"
    )
    assert said(chained).gpu_shortage is not None
    warned = "W bfc_allocator.cc:271] Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.55GiB\n"
    assert said(warned).gpu_shortage is None


def test_another_process_is_blamed_only_if_the_job_would_have_fitted_without_it():
    assert said(CROWDED).gpu_shortage.taken_by_others / GIB == pytest.approx(30)
    assert not said(CROWDED.replace("allocate 2.00", "allocate 35.00")).gpu_shortage.taken_by_others
    assert not said(NEW_TORCH.partition(" Including")[0]).gpu_shortage.taken_by_others
    in_a_container = NEW_TORCH.replace("Including non-PyTorch memory, this process", "Process 4711")
    assert said(in_a_container).gpu_shortage == said(NEW_TORCH).gpu_shortage
    old = (
        "RuntimeError: CUDA out of memory. Tried to allocate 392.00 MiB (GPU 0; 10.92 GiB total capacity; "
        "3.24 GiB already allocated; 216.69 MiB free; 3.33 GiB reserved in total by PyTorch)"
    )
    assert said(old).gpu_shortage.taken_by_others > 5 * GIB


def test_a_limit_of_the_programs_own_is_told_apart():
    limited = NEW_TORCH.replace("39.39", "79.00").replace("399.36 MiB", "40.00 GiB")
    assert said(limited.replace("Of the", "39.50 GiB allowed; Of the")).gpu_shortage.own_limit == 39.5 * GIB


def test_the_cause_is_found_above_torchruns_report_and_the_other_ranks():
    ranks = [f"{TRACEBACK}{NEW_TORCH}", f"{TRACEBACK * 10}RuntimeError: Connection closed by peer"]
    log = "".join(f"[rank{n}]: {line}\n" for n, text in enumerate(ranks) for line in text.splitlines())
    words = said(log + TORCHRUN)
    assert words.gpu_shortage.needed == 41 * GIB and words.cause.startswith("torch.OutOfMemoryError")
    assert "CUDA out of memory" in words.tail and "Root Cause" not in words.tail
    assert "failed (exitcode: 1)" in said(TORCHRUN).cause


def test_what_differs_from_job_to_job_makes_no_other_cause():
    lines = [
        "OSError: 0x7f3a9c at /tmp/tmpab_x91kq/run-9f3e21ab, shape [1, 2, 3], loss nan, 20.00 MiB, with adam",
        "OSError: 0x55d0 at /tmp/tmpqwertyui/run-00c1d2e3, shape [64], loss -1.5e-07, 1.50 GiB, with sgd",
    ]
    assert len({pattern_of(line, {"adam", "sgd"}) for line in lines}) == 1
    assert pattern_of("No module named 'h5py'") != pattern_of("No module named 'cv2'")
