"""What people get wrong with hosts at first, and what they are told."""


def test_a_laptop_with_no_gpu_points_to_its_hosts(hosts, laptop):
    hosts.add("box1")
    hosts.add("box2")
    assert "add `--on box1,box2`" in laptop("submit", "--", "true", status=2).stderr
    assert {one["check"]: one["status"] for one in laptop.json("doctor")}["devices"] == "warning"


def test_a_program_of_the_laptops_environment_is_refused_with_the_remedy(hosts, laptop):
    hosts.add("box1")
    hosts.add("box2")
    said = laptop("submit", "--on", "box1", "--", ".venv/bin/python", status=2).stderr
    assert "`setup` can activate" in said
    said = laptop("submit", "--on", "box1,box2", "--", "nonesuch", status=2).stderr
    assert "\nOn box2: cannot run nonesuch" in said and "`setup` can activate" in said


def test_listings_take_several_targets_as_submit_does(hosts, laptop):
    hosts.add("box1")
    hosts.add("box2")
    jobs = [laptop.submit("--on", name, "--", "true") for name in ("box1", "box2")]
    for job in jobs:
        laptop.finish(job)
    for named, listed in {"box1,box2": jobs, "all": jobs, "box2,gone": jobs[1:]}.items():
        assert sorted(job["id"] for job in laptop.json("ls", "--on", named)) == listed
        assert laptop.json("usage", "--on", named)["total"]["jobs"] == len(listed)
