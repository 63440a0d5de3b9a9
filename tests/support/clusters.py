"""A real Ray cluster on this machine."""

from contextlib import contextmanager

import ray
from ray.cluster_utils import Cluster

from support import frameworks


@contextmanager
def two_nodes(cpus, head_resources, other_resources):
    small = {"num_cpus": cpus, "object_store_memory": 100 * 2**20}
    with frameworks.hidden():  # The examples and the manual's samples run with them.
        cluster = Cluster(
            initialize_head=True, head_node_args={**small, "include_dashboard": False, "resources": head_resources}
        )
        cluster.add_node(**small, resources=other_resources)
        ray.init(address=cluster.address)
        yield
        ray.shutdown()
        cluster.shutdown()
