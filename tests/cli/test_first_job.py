def test_a_job_runs_on_idle_cards_and_leaves_a_receipt(gpuce, standin):
    standin.occupy(0)
    job = gpuce.submit("--gpus", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert gpuce.output(job) == "1,2\n"
    receipt = gpuce.show(job)
    assert [gpu["uuid"] for gpu in receipt["gpus"]] == standin.uuids[1:3]
    assert receipt["usage"]["gpu_seconds"] > 0


def test_run_passes_on_the_streams_and_the_exit_status(gpuce):
    assert gpuce("run", "--", "sh", "-c", "cat; exit 7", input="hello", status=7).stdout == "hello"
