"""Work on one user's files, on a shared site."""

import asyncio
from types import SimpleNamespace

import pytest

from gpuce.model.errors import GpuceError
from gpuce.targets.batch.follower import Follower


def follower_with(command_timeout):
    cluster = SimpleNamespace(
        site=SimpleNamespace(home=SimpleNamespace(system=True)),
        settings=SimpleNamespace(command_timeout=command_timeout),
        call_for=lambda job, work: work(),
    )
    return Follower(None, cluster, 1, None, None)


def test_work_that_comes_during_other_work_has_its_turn():
    async def work():
        steps.append("begun")
        await asyncio.sleep(0)
        steps.append("done")

    async def test():
        follower = follower_with(600)
        await asyncio.gather(*(follower.with_files(None, work) for _ in range(3)))

    steps = []
    asyncio.run(test())
    assert steps == ["begun", "done"] * 3


def test_nothing_more_is_begun_on_files_that_hang():
    async def hang():
        begun.append(True)
        await asyncio.Event().wait()

    async def test():
        follower = follower_with(0.01)
        for _ in range(2):
            with pytest.raises(GpuceError, match="do not answer"):
                await follower.with_files(None, hang)

    begun = []
    asyncio.run(test())
    assert len(begun) == 1
