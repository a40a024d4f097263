"""lose_a_node.py BINARY OUTPUT FLAGS…: runs two shards on two nodes, and kills one node."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

# Only this process has the module; the workers must be sent it.
sys.path.append(str(Path(__file__).parents[2] / "python"))
import plimsoll_ray  # noqa: E402

binary, output, *flags = sys.argv[1:]
assert not subprocess.check_output(["ip", "route"]), "there is no way out of this network"
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
doomed = cluster.add_node(**node)
ray.init(address=cluster.address, _node_ip_address="127.0.0.1")

shards = [Path(plimsoll_ray.shard_pattern(output).format(shard=index)) for index in range(2)]
with ThreadPoolExecutor(1) as pool:
    job = pool.submit(plimsoll_ray.run, flags, output, shards=2, binary=binary)
    while not all(shard.exists() and shard.stat().st_size for shard in shards):
        assert not job.done(), job.result()
        time.sleep(0.01)
    cluster.remove_node(doomed, allow_graceful=False)
    assert job.result() == 0
assert sorted(node["Alive"] for node in ray.nodes()) == [False, True]
ray.shutdown()
cluster.shutdown()
