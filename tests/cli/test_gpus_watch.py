import json


def test_gpus_keeps_refreshing(gpuce, standin):
    assert "--watch" in gpuce.refusal("gpus", "--watch", "often")
    with gpuce.start("gpus", "--json", "--watch", "0.1s") as watcher:
        try:
            loads = (json.loads(line)[0]["utilization"] for line in watcher.stdout)
            assert next(loads) == 0
            standin.set(0, util=90)
            assert 0.9 in loads
        finally:
            watcher.terminate()
