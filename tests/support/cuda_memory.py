"""As `sitecustomize`: PyTorch's large allocations fail as on the job's stand-in card, or else cost nothing.

They also wait for the file that ALLOCATION_GATE names, so that a test decides how long its jobs run.
"""

import os
import sys
import time

MESSAGE = (
    "CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a total capacity of {has:.2f} GiB of which "
    "{free:.2f} GiB is free. Including non-PyTorch memory, this process has 400.00 MiB memory in use. Of the "
    "allocated memory 1.00 KiB is allocated by PyTorch, and 2.00 MiB is reserved by PyTorch but unallocated."
)

if sys.orig_argv[1:2] == ["train.py"]:
    import torch

    real_empty = torch.empty

    def empty(*sizes, **options):
        if not sizes or not isinstance(sizes[0], int) or sizes[0] < 1 << 30:
            return real_empty(*sizes, **options)
        while not os.path.exists(os.environ["ALLOCATION_GATE"]):
            time.sleep(0.1)
        has = float(os.environ["CARD_GIB"].split()[int(os.environ["GPUCE_GPU_INDICES"])])
        if (asked := sizes[0] / (1 << 30)) > has:
            raise torch.OutOfMemoryError(MESSAGE.format(asked=asked, has=has, free=has - 0.39))
        return real_empty(0, **options)

    torch.empty = empty
