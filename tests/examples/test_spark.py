import os
import sys
from pathlib import Path

import pytest

from tests.support import needs

EXAMPLE = Path(__file__).parents[2] / "examples/spark/tasks.py"
LOOPBACK_ONLY = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


@pytest.mark.slow
def test_each_task_of_the_real_spark_gets_one_of_the_jobs_devices(gpuce, standin, folder):
    needs.root()
    needs.programs("java", "unshare", "ip")
    spark = Path(pytest.importorskip("pyspark").__file__).parent
    # Spark's worker writes below its home, which must not be the installed package.
    home = folder / "spark"
    home.mkdir()
    for part in "bin", "jars", "python":
        (home / part).symlink_to(spark / part)
    environ = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SPARK_HOME": home,
        "SPARK_LOCAL_DIRS": folder,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    standin.occupy(0)
    job = gpuce.submit("--gpus", 2, "--", *LOOPBACK_ONLY, "python3", EXAMPLE, env=environ)
    tasks, devices = zip(*(line.split(" has ") for line in gpuce.output(job).splitlines()), strict=True)
    assert (tasks, set(devices)) == (("task 0", "task 1"), set(standin.uuids[1:3]))
