import asyncio

import pytest

from gpuce.daemon.remote.tokens import Tokens
from gpuce.store.store import Store


def test_a_token_made_to_share_an_id_revokes_no_other(tmp_path):
    async def owners_left():
        store = Store(str(tmp_path / "store.db"), pytest.fail)
        tokens = Tokens(store.tokens)
        for uid in 1, 2:
            tokens.add("a" * 63 + str(uid), uid, "", [], 60)
        tokens.revoke("a" * 10, 2)
        left = [len(tokens.listed(uid)) for uid in (1, 2)]
        store.database.close()
        return left

    assert asyncio.run(owners_left()) == [1, 0]
