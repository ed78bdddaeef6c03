"""A target's answer that crosses a command, with a target that does what the test says."""

from gpuce.daemon import places
from gpuce.model.errors import Refused
from gpuce.model.life import Acknowledged, NeverStarted
from tests.support.queues import on_a_bench


def hand_over(bench, job_id):
    attempt = bench.queue.begin(bench.queue.job(job_id), bench.target, None)
    attempt.report(Acknowledged("1", "queued"))
    return attempt


def test_a_job_that_is_given_back_during_a_hold_is_held(folder):
    async def test(bench):
        attempt = hand_over(bench, (await bench.submit())[0])

        async def give_back(verb, attempts):
            attempt.report(NeverStarted())

        bench.target.control = give_back
        await bench.control("hold")
        assert attempt.job.state == "held"

    on_a_bench(folder, test)


def test_a_refusal_withdraws_no_submission_of_which_a_job_has_been_taken(folder):
    async def test(bench):
        attempt = hand_over(bench, (await bench.submit(3))[0])

        async def refuse(first):
            raise Refused("no more")

        bench.target.accept = refuse
        remarks = await places.accept(bench.queue, attempt.job.submission)
        assert remarks == ["jobs 2-3 will not run: no more"]
        assert [job.state for job in bench.jobs()] == ["waiting", "cancelled", "cancelled"]

    on_a_bench(folder, test)


def test_a_target_has_no_room_for_a_job_that_has_been_moved_since_it_chose_it(folder):
    async def test(bench):
        job = bench.queue.job((await bench.submit())[0])
        assert bench.queue.room(job, bench.target)
        bench.queue.ledger.revise(job, job.submission.revised('{"fields": {"target": "other"}}'), "moved")
        assert not bench.queue.room(job, bench.target)

    on_a_bench(folder, test)
