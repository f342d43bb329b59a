"""The adapter for Spark MLlib in local mode."""

from functools import partial

from pyspark.ml.clustering import GaussianMixture
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession, functions

from benchmarks.problems import Shape
from benchmarks.timing import Timing, time_call, time_fixed_iterations

PARTITION_COUNT = 20
SESSION_CONFIG = {
    "spark.driver.memory": "12g",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
}


def time_cached_iteration(shape: Shape, threads: int) -> Timing:
    """Return the duration of an EM iteration on cached rows of `shape` that Spark generates."""
    builder = SparkSession.builder.master(f"local[{threads}]").config(map=SESSION_CONFIG)
    with builder.getOrCreate() as spark:
        component = functions.col("id") % shape.k
        columns = [
            (functions.randn(index) + component * (index + 1) % 3).alias(f"x{index}")
            for index in range(shape.d)
        ]
        rows = spark.range(shape.n, numPartitions=PARTITION_COUNT).select(*columns)
        rows = VectorAssembler(inputCols=rows.columns, outputCol="features").transform(rows)
        rows = rows.select("features").cache()

        def run_em(iteration_count: int) -> Timing:
            model = GaussianMixture(k=shape.k, maxIter=iteration_count, tol=0)
            timing = time_call(partial(model.fit, rows))
            return Timing(timing.seconds, iteration_count=iteration_count)

        run_em(1)  # Fills the cache and warms up the JVM.
        return time_fixed_iterations(run_em, short_count=1, long_count=3, repeat_count=1)
