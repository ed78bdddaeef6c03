import asyncio

import pytest

from gpuce.daemon.remote.tokens import Tokens
from gpuce.model.errors import Refused
from gpuce.store.store import Store
from gpuce.store.tokens import StoredToken


def test_a_token_made_to_share_an_id_revokes_no_other(tmp_path):
    async def owners_left():
        store = Store(str(tmp_path / "store.db"), pytest.fail)
        tokens = Tokens(store.tokens)
        for uid in 1, 2:
            tokens.add(StoredToken("a" * 63 + str(uid), uid, "", [], 0, 60, "", uid))
        tokens.revoke("a" * 10, 2)
        left = [len(tokens.listed(uid, 60)) for uid in (1, 2)]
        store.database.close()
        return left

    assert asyncio.run(owners_left()) == [1, 0]


def test_a_user_has_a_bounded_number_of_tokens_and_expired_ones_make_way(tmp_path):
    async def check():
        store = Store(str(tmp_path / "store.db"), pytest.fail)
        tokens, first = Tokens(store.tokens), StoredToken("0" * 64, 1, "", [], 0, 60, "", 1)
        for number in range(1, 1001):
            store.tokens.add(first._replace(hash=f"{number:064}"))
        with pytest.raises(Refused, match="1,000 tokens"):
            tokens.add(first)
        tokens.add(first._replace(created_at=60, expires_at=120))
        assert len(tokens.listed(1, 60)) == 1000 and store.tokens.get(first.hash)
        store.database.close()

    asyncio.run(check())
