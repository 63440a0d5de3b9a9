"""Usage: python -m benchmarks [--quick] [NAME ...]"""

import argparse
import importlib
import logging
import os
import platform
from importlib.metadata import version

NAMES = [
    "results",
    "release",
    "uploads",
    "tensorflow_loop",
    "sweep",
    "writers",
    "reading",
    "startup",
    "growth",
    "media",
    "answers",
]


def main():
    parser = argparse.ArgumentParser(description="Measure tune_loggers beside its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; default: all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the benchmarks work")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps Ray on loopback
        RAY_USAGE_STATS_ENABLED="0",
        TF_CPP_MIN_LOG_LEVEL="3",
        TF_ENABLE_ONEDNN_OPTS="0",  # or TensorFlow prints a notice
    )
    import ray

    from benchmarks import measure

    measure.QUICK = arguments.quick
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("ray", "tensorflow", "torch", "tensorboardX", "tbparse")
    )
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {packages}\n")
    ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    for name in arguments.names or NAMES:
        importlib.import_module(f"benchmarks.{name}").run()


if __name__ == "__main__":
    main()
