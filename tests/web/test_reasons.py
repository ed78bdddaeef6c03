"""What a job's reason tells a subject of other users."""

from gpuce.devices import claims
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import site as sites


def test_a_subject_is_not_told_whose_turn_it_is(folder, standin, make_driver):
    standin.resize(2)
    other = make_driver(standin.environ, needs.as_user(54322))
    with sites.running(folder, standin.environ) as site:
        ann = site.issuer.token("ann")
        site.start(ann)
        other.submit("--gpus", 2, "--", "true")
        eventually(lambda: all(claims.holder(f"{uuid}/next") for uuid in standin.uuids))
        job = site.submit(ann, "true")
        eventually(lambda: "a job of 54322's" in (site.root.show(job)["reason"] or ""))
        for path in f"/jobs/{job}/why", f"/jobs/{job}", "/jobs", "/queue":
            eventually(lambda path=path: "another user's turn" in site.get(ann, path).text)
            assert "54322's" not in site.get(ann, path).text
        assert "54322's" not in site.get(ann, "/devices").text
