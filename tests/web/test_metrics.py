"""Metrics by user and card."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support import site as sites

MODEL = r"Odd\ncard, {1}\\"


def figures(site, token, metric, *labels):
    families = text_string_to_metric_families(site.get(token, "/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == metric]
    return {tuple(sample.labels[label] for label in labels): sample.value for sample in samples}


def test_they_show_who_holds_and_waits_but_not_to_a_subject(folder, standin):
    standin.resize(3)
    standin.set(2, name=MODEL, util=50)
    with sites.running(folder, standin.environ) as site:
        alice, ann = site.user("alice"), site.issuer.token("ann")
        alice.reach(alice.submit("--", "sleep", 900), "running")
        site.start(ann)
        alice.submit("--gpus", 2, "--", "true")
        local = site.user("bob")("token", "create", "--scope", "read").stdout

        gpus = figures(site, local, "gpuce_user_gpus", "user", "use")
        assert {key: count for key, count in gpus.items() if count} == {
            ("alice", "held"): 1,
            ("alice", "wanted"): 2,
            ("pool01", "held"): 1,
        }
        assert figures(site, local, "gpuce_user_jobs", "user", "state")["alice", "waiting"] == 1
        assert figures(site, local, "gpuce_device_jobs", "user") == {("alice",): 1, ("pool01",): 1}
        assert figures(site, local, "gpuce_device_state", "index", "state")["0", "allocated"] == 1
        assert figures(site, local, "gpuce_device_utilization_ratio", "model")[MODEL,] == 0.5
        assert len(figures(site, local, "gpuce_device_memory_used_bytes", "uuid")) == 3

        assert figures(site, ann, "gpuce_device_jobs", "user") == {("pool01",): 1}
        assert "alice" not in site.get(ann, "/metrics").text
        assert "alice" not in site.get(ann, "/devices").text
        waiting = site.submit(ann, "true", gpus=3)
        assert "alice" not in site.get(ann, f"/jobs/{waiting}/why").text
