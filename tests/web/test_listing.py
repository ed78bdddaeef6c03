"""Listing jobs over REST."""

import pytest

from gpuce.api import calls
from gpuce.connections.rest import RestConnection
from gpuce.model.errors import NotFound
from tests.support import site as sites
from tests.support.service import serving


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


def test_a_route_that_the_service_lacks_is_named(gpuce):
    newer = calls.Call[calls.NoParams, None]("newer", "", "any", calls.RestRoute("GET", "/newer", "newer"))
    refusal = pytest.raises(NotFound, match=r"needs a newer gpuce .* no /newer")
    with serving(gpuce) as url, RestConnection(url, {}, "token", 90) as connection, refusal:
        connection.call(newer, {})
