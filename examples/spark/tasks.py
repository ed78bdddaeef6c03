"""A Spark job whose tasks each get a GPU of their own. Needs pyspark and Java.

gpuce run --gpus 2 -- python3 tasks.py

Spark's worker writes in SPARK_HOME, by default pyspark's own folder, so that must be yours.
"""

import os
import shutil

from pyspark import BarrierTaskContext, SparkConf, SparkContext


def task(_):
    context = BarrierTaskContext.get()
    (address,) = context.resources()["gpu"].addresses
    # Spark only hands out the address. On NVIDIA, put it in CUDA_VISIBLE_DEVICES before CUDA starts.
    yield f"task {context.partitionId()} has {address}"


def main():
    gpus = int(os.environ["GPUCE_GPU_COUNT"])
    settings = {
        # One worker on this machine, with a core for each GPU. The master `local` does not schedule GPUs.
        "spark.master": f"local-cluster[1,{gpus},1024]",
        "spark.app.name": "tasks",
        "spark.worker.resource.gpu.discoveryScript": shutil.which("gpuce-spark-discovery"),
        "spark.worker.resource.gpu.amount": gpus,
        "spark.executor.resource.gpu.amount": gpus,
        "spark.task.resource.gpu.amount": 1,
        "spark.ui.enabled": "false",
    }
    with SparkContext(conf=SparkConf().setAll(settings.items())) as spark:
        # A barrier runs all the tasks at once, as distributed training does, so no two have the same GPU.
        for line in spark.parallelize(range(gpus), gpus).barrier().mapPartitions(task).collect():
            print(line)


if __name__ == "__main__":
    main()
