"""TF2Logger alone, beside a loop of tf.summary.scalar."""

import tensorflow as tf

from benchmarks import workloads
from benchmarks.measure import Stopwatch, compare, report, require_same, scalars, scaled
from tune_loggers import TF2Logger


def run():
    results = workloads.nested_floats(100, scaled(300))

    def ours(directory):
        with Stopwatch() as watch, TF2Logger({}, directory) as logger:
            for result in results:
                logger.on_result(result)
        return watch.seconds / len(results)

    def theirs(directory):
        with Stopwatch() as watch, (writer := tf.summary.create_file_writer(str(directory))).as_default():
            for result in results:
                step = result["training_iteration"]
                for group, metrics in result.items():
                    for name, value in metrics.items() if isinstance(metrics, dict) else ():
                        tf.summary.scalar(f"{group}/{name}", value, step)
                writer.flush()
        writer.close()
        return watch.seconds / len(results)

    medians = compare(
        {"ours": ours, "tf": theirs}, lambda d: require_same(scalars(d["tf"]), scalars(d["ours"]), "scalars"), 3
    )
    report("TF2Logger per result, 100 floats", "tf.summary.scalar", medians["tf"], medians["ours"])
