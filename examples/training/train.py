"""A PyTorch training loop that saves a checkpoint when gpuce asks, and goes on from it in the next attempt.

gpuce submit --time 4h --signal USR1@5m --grace 2m --resume-on timeout,preempted -- python train.py
gpuce submit --gpus 2 --time 4h --grace 2m --resume-on timeout -- torchrun --nproc-per-node 2 train.py
gpuce submit --param lr=0.001,0.01,0.1 -- python train.py --lr {lr} --steps 100
"""

import argparse
import json
import os
import signal
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader, IterableDataset

# A job keeps its id from one attempt to the next, and the jobs of a sweep each have their own.
CHECKPOINT = f"checkpoint-{os.environ.get('GPUCE_JOB_ID', 'by-hand')}.pt"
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


def tell_gpuce(variable, text):
    if RANK == 0 and variable in os.environ:
        Path(os.environ[variable]).write_text(text)


def validation_loss(model):
    points = torch.randn(1000, 16, generator=torch.Generator().manual_seed(1234)).to(DEVICE)
    with torch.no_grad():
        return torch.nn.functional.mse_loss(model(points), points.sum(1, keepdim=True)).item()


def save(path, model, optimizer, step):
    """Renamed into place, so that a kill leaves the previous checkpoint whole."""
    if RANK == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{path}.new")
        os.replace(f"{path}.new", path)
        tell_gpuce("GPUCE_RESULT", json.dumps({"loss": validation_loss(model), "step": step}))


def restore(path, model, optimizer):
    """Returns the number of steps that are done."""
    if not os.path.exists(path):
        return 0
    state = torch.load(path, map_location=DEVICE)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def train(options):
    torch.manual_seed(options.seed)
    model = torch.nn.Linear(16, 1).to(DEVICE)
    model.ballast = torch.empty(options.ballast << 30, dtype=torch.uint8, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
    step = restore(options.checkpoint, model, optimizer)
    # Each rank and each attempt gets points of its own.
    torch.manual_seed(hash((options.seed, RANK, step)))
    # The next line waits for all ranks, so each has its handlers by the time that the first says it starts.
    requests = Requests()
    forward = torch.nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    batches = iter(DataLoader(Points(), batch_size=options.batch_size, num_workers=options.workers))
    say(f"starting at step {step} on {DEVICE}, CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}")
    if deadline := os.environ.get("GPUCE_DEADLINE"):
        say(f"this attempt has until {time.ctime(int(deadline))}")

    while step < options.steps:
        points, sums = (part.to(DEVICE) for part in next(batches))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(points), sums).backward()
        optimizer.step()
        step += 1
        if request := requests.take():
            save(options.checkpoint, model, optimizer, step)
            say(f"saved step {step} on {request.name}")
            if request == signal.SIGTERM:
                return  # With 0, or torchrun would stop the ranks that are still saving.
    save(options.checkpoint, model, optimizer, step)
    # Without this, a run that finishes after its warning would be taken for one that has only saved.
    tell_gpuce("GPUCE_DONE", "")
    say(f"finished at step {step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(fromfile_prefix_chars="@")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ballast", type=int, default=0, help="GiB to take up, as a larger model would")
    parser.add_argument("--workers", type=int, default=2, help="processes that load data")
    parser.add_argument("--checkpoint", default=CHECKPOINT)
    options = parser.parse_args()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    train(options)
    if distributed.is_initialized():
        distributed.destroy_process_group()
