"""For `packing.py`: runs a command many times in a peer's pool of eight workers, which it starts on Slurm.

    python packing_peers.py parsl|dask usual|tuned ALLOCATIONS COUNT COMMAND...

It prints when its imports were done and when the last result came, and so leaves out the pool's shutdown.
Every address is given, since both peers would otherwise look for theirs on the internet.
"""

import sys
import time

WORKERS = 8
# The lab's nodes share its loopback.
ADDRESS = "127.0.0.1"


def run(command):
    import subprocess  # Parsl sends a function without its globals.

    return subprocess.run(command).returncode


def in_parsl(tuned, allocations, commands):
    import parsl
    from parsl.executors import HighThroughputExecutor
    from parsl.providers import SlurmProvider

    imported, each = time.time(), WORKERS // allocations
    size = {"cores_per_node": each, "gres": f"gpu:{each}", "exclusive": False}
    provider = SlurmProvider(init_blocks=allocations, max_blocks=allocations, **size)
    executor = HighThroughputExecutor(provider=provider, address=ADDRESS, max_workers_per_node=each)
    # Usually it waits five seconds before it asks for its allocations, and logs each task several times.
    quick = {"strategy": "none", "strategy_period": 0.1, "initialize_logging": False} if tuned else {}
    with parsl.load(parsl.Config([executor], usage_tracking=0, **quick)):
        futures = list(map(parsl.python_app(run), commands))
        return imported, [future.result() for future in futures], time.time()


def in_dask(tuned, allocations, commands):
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    imported, each = time.time(), WORKERS // allocations
    # One process with a thread for each job, and none to watch over it, is the quickest to start.
    quick = {"processes": 1, "nanny": False} if tuned else {}
    cluster = SLURMCluster(
        cores=each,
        memory="1GiB",
        job_extra_directives=[f"--gres=gpu:{each}"],
        scheduler_options={"host": ADDRESS, "dashboard": False, "dashboard_address": f"{ADDRESS}:0"},
        worker_extra_args=["--host", ADDRESS, "--no-dashboard", "--dashboard-address", f"{ADDRESS}:0"],
        **quick,
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=allocations)
        return imported, client.gather(client.map(run, commands, pure=False)), time.time()


def main(peer, settings, allocations, count, *command):
    pool = {"parsl": in_parsl, "dask": in_dask}[peer]
    imported, statuses, ended = pool(settings == "tuned", int(allocations), [command] * int(count))
    assert statuses == [0] * int(count)
    print(imported, ended)


if __name__ == "__main__":
    main(*sys.argv[1:])
