"""A PyTorch training loop that saves a checkpoint when gpuce asks, and goes on from it in the next attempt.

gpuce submit --time 4h --signal USR1@5m --grace 2m --retries 5 -- python train.py
gpuce submit --gpus 2 --time 4h --grace 2m --retries 5 -- torchrun --nproc-per-node 2 train.py
"""

import argparse
import os
import signal
from collections import Counter

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader, IterableDataset

CHECKPOINT = "checkpoint.pt"
RANK = int(os.environ.get("RANK", 0))
DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


class Points(IterableDataset):
    """Random points, each with the sum of its coordinates."""

    def __iter__(self):
        while True:
            point = torch.randn(16)
            yield point, point.sum(0, keepdim=True)


class Requests:
    """A handler only notes its signal. The loop acts on it between steps, when the model is whole."""

    SIGNALS = signal.SIGTERM, signal.SIGUSR1

    def __init__(self):
        self._heard, self._heeded = Counter(), Counter()
        for number in self.SIGNALS:
            signal.signal(number, lambda number, frame: self._heard.update([number]))

    def take(self):
        """The ranks get a signal a moment apart. All act on it once, when the first of them has heard it."""
        heard = torch.tensor([self._heard[number] for number in self.SIGNALS], device=DEVICE)
        if distributed.is_initialized():
            distributed.all_reduce(heard, distributed.ReduceOp.MAX)
        for number, count in zip(self.SIGNALS, heard.tolist(), strict=True):
            if count > self._heeded[number]:
                self._heeded[number] = count
                return number
        return None


def say(text):
    if RANK == 0:
        print(text)


def save(model, optimizer, step):
    """Renamed into place, so that a kill leaves the previous checkpoint whole."""
    if RANK == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{CHECKPOINT}.new")
        os.replace(f"{CHECKPOINT}.new", CHECKPOINT)


def restore(model, optimizer):
    """Returns the number of steps that are done."""
    if not os.path.exists(CHECKPOINT):
        return 0
    state = torch.load(CHECKPOINT, map_location=DEVICE)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def train(steps):
    model = torch.nn.Linear(16, 1).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    step = restore(model, optimizer)
    forward = torch.nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    batches = iter(DataLoader(Points(), batch_size=64, num_workers=2))
    requests = Requests()
    say(f"starting at step {step} on {DEVICE}, CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}")

    while step < steps:
        points, sums = (part.to(DEVICE) for part in next(batches))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(points), sums).backward()
        optimizer.step()
        step += 1
        if request := requests.take():
            save(model, optimizer, step)
            say(f"saved step {step} on {request.name}")
            if request == signal.SIGTERM:
                return  # With 0, or torchrun would stop the ranks that are still saving.
    save(model, optimizer, step)
    say(f"finished at step {step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(fromfile_prefix_chars="@")
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    if "RANK" in os.environ:
        distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    train(steps)
    if distributed.is_initialized():
        distributed.destroy_process_group()
