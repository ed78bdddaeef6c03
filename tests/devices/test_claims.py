import os
import select
import subprocess
import uuid

import pytest

from gpuce.devices import claims


@pytest.fixture
def name():
    return f"GPU-{uuid.uuid4()}"


def test_claims_are_taken_all_or_nothing_and_name_their_holder(name):
    held = claims.take_all([name])
    assert f"(pid {os.getpid()})" in claims.holder(name)
    assert claims.take_all([f"{name}-free", name]) is None
    assert claims.holder(f"{name}-free") is None
    claims.release(held)
    assert claims.holder(name) is None


def test_a_claim_ends_with_its_last_holder_and_wakes_whoever_watches(name):
    claim = claims.take(name)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[claim.fileno()]) as holder:
        claim.close()
        watch = claims.watch(name)
        assert claims.take(name) is None and not select.select([watch], [], [], 0)[0]
        holder.kill()
    assert select.select([watch], [], [], 60)[0] and claims.watch(name) is None
    watch.close()


def test_a_claim_that_nobody_drains_still_counts_as_held(name):
    claim = claims.take(name)
    claim.listen(1)
    assert [claims.holder(name) for _ in range(5)][-1] == "another gpuce job"
    claims.drain(claim)
    assert "pid" in claims.holder(name)
    claim.close()


def test_another_scope_has_claims_of_its_own(name, monkeypatch):
    outer = claims.take(name)
    monkeypatch.setenv(claims.SCOPE_VARIABLE, "inner")
    assert claims.holder(name) is None
    outer.close()
