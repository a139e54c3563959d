"""A two-node Ray cluster on loopback. Prints its address, and lives until stdin closes."""

import os
import sys

from vitcli.distributed import LOOPBACK_ONLY, RAY_SETTINGS, without_cloud_probe

if __name__ == "__main__":
    os.environ.update(RAY_SETTINGS | LOOPBACK_ONLY)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    with without_cloud_probe():
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=200 << 20)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
