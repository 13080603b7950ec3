"""`python node.py ADDRESS` is a node of two CPUs. `ray start` would look for a route out to learn its own address."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

sizes = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **sizes), head=False)
print("ready", flush=True)
signal.pause()
