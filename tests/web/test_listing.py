"""Listing one user's jobs over REST."""

from tests.support import site as sites


def test_a_listing_is_narrowed_by_user_and_tells_a_subject_of_nobody_else(folder, standin):
    with sites.running(folder, standin.environ) as site:

        def ids(token, user):
            return [job["id"] for job in site.get(token, "/jobs", params={"user": user}).json()["jobs"]]

        subject = site.issuer.token("ann")
        hers, his = site.submit(subject, "true"), site.user("bob").submit("--", "true")
        account, roots = site.root.show(hers)["user"], site.root("token", "create").stdout.strip()
        assert (ids(roots, account), ids(roots, "bob")) == ([hers], [his])
        assert (ids(subject, account), ids(subject, "bob"), ids(subject, "nobody-here")) == ([hers], [], [])
        latest = [site.get(token, "/latest").json()["id"] for token in (subject, roots)]
        assert latest == [hers, None]
