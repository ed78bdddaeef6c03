"""Grid jobs of two users in one queue."""

import pytest

from tests.support import system as systems
from tests.support.blah import BlahClient


@pytest.mark.slow
def test_a_grid_job_is_its_owners(folder, standin):
    with systems.running(folder, environ=standin.environ) as system:
        ann, bob = system.user("daemon"), system.user("bin")
        ann.write("run.sh", "until grep new $X509_USER_PROXY >made; do sleep 0.05; done; id -un >>made")
        ann.write("old", "old")
        with BlahClient(ann.start("blahp")) as hers, BlahClient(bob.start("blahp")) as his:
            job = hers.submit('Cmd = "run.sh"; x509UserProxy = "old"; TransferOutput = "made"')
            assert his.do("BLAH_JOB_STATUS_ALL") == ["[]"]
            assert his.ask("BLAH_JOB_CANCEL", job)[0] == "1"
            hers.reach(job, 2)
            hers.do("BLAH_JOB_REFRESH_PROXY", job, ann.write("renewed", "new"))
            assert hers.reach(job, 4)["ExitCode"] == 0
            assert "another user's" in his.ask("BLAH_JOB_STATUS", job)[1]
        number = job.rpartition("/")[2]
        (fetched,) = ann.json("output", number)
        assert (ann.folder / fetched).read_text() == (ann.folder / "made").read_text() == "new\ndaemon\n"
        assert "another user's" in bob.refusal("output", number)
