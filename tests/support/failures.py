"""What PyTorch prints when it fails."""

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\n'
_NO_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "39.39 GiB of which 399.36 MiB is free. {others}Including non-PyTorch memory, this process has {own}.00 GiB memory "
    "in use. Of the allocated memory {tensors}.00 GiB is allocated by PyTorch, and 155.23 MiB is reserved by PyTorch "
    "but unallocated."
)
NEW_TORCH = _NO_MEMORY.format(others="", own=39, tensors=38)
CROWDED = _NO_MEMORY.format(others="Process 777 has 30.00 GiB memory in use. ", own=9, tensors=8)
TORCHRUN = """\
W0101 10:00:00.000000 10 torch/distributed/elastic/multiprocessing/api.py:897] Sending process 12 closing signal SIGTERM
E0101 10:00:01.000000 10 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1) local_rank: 0
Traceback (most recent call last):
  File "torch/distributed/launcher/api.py", line 264, in launch_agent
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
------------------------------------------------------------
Failures:
  <NO_OTHER_FAILURES>
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  time      : 2027-01-01_10:00:00
  host      : node1
  rank      : 0 (local_rank: 0)
  exitcode  : 1 (pid: 11)
  error_file: <N/A>
  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html
============================================================
"""
