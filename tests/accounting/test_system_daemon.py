import pytest

from tests.support import system


@pytest.mark.slow
def test_users_of_a_system_daemon_see_their_own_usage_and_administrators_all(folder):
    with system.running(folder, '[system]\nadmins = ["sys"]\n') as running:
        one, other, admin = map(running.user, ["daemon", "bin", "sys"])
        for user in one, other:
            user("submit", "--wait", "--gpus", 0, "--", "true")

        def users(driver, *words):
            return sorted(row["user"] for row in driver.json("usage", "--by", "user,month", *words)["rows"])

        assert (users(one), users(one, "--user", "bin")) == (["daemon"], [])
        assert users(admin) == users(running.root) == ["bin", "daemon"]
        assert "only root" in one.refusal("apel", "--site", "S", "--out", "out")
