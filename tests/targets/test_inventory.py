"""Which of a cluster's cards the queue's own jobs are shown to hold."""

from gpuce.targets.batch.inventory import HeldCard, device_rows, node_names
from gpuce.targets.batch.scheduler import Card, Node


def test_jobs_whose_cgroups_renumber_their_cards_still_get_one_each():
    states = "free", "allocated", "allocated", "allocated"
    cards = [Card(index=n, state=state, reason="held" if n else None) for n, state in enumerate(states)]
    held = [HeldCard(job, f"job {job}", "gpu", None, number, False) for job, number in [(7, 0), (8, 1)]]
    rows = device_rows(
        [Node(name="n1", cards=cards), Node(name="n2", cards=cards)], "far", None, {"n1": held}
    )
    assert [(row.jobs, row.reason) for row in rows[:4]] == [
        ([], None),
        ([8], "job 8"),
        ([7], "job 7"),
        ([], "held"),
    ]
    assert not any(row.jobs for row in rows[4:])


def test_a_list_of_nodes_is_spelt_out():
    assert node_names("n[08-09,12]-ib,m1.example") == ["n08-ib", "n09-ib", "n12-ib", "m1.example"]
