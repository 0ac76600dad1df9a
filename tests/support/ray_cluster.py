"""Run a job on a two-node Ray cluster, kill the node that runs it, and check that it resumes on the other.

tests/jobs/test_cluster.py runs this script in a network namespace. Arguments: a home directory and a model directory.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from tests.stress.fault_injection import JOB_SETTINGS
from tests.support.server import CLASSIFICATION_CSV, JOBS_PATH, Service, has_exited, wait_until

NODE_OPTIONS = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}


def main(home, model_dir):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **NODE_OPTIONS})
    try:
        with Service(Path(home), model_dir=model_dir, ray_address=cluster.address, lease_seconds=5) as service:
            job = service.submit(service.upload_text(CLASSIFICATION_CSV), suffix="placed", **JOB_SETTINGS)

            def get_event_log():
                return str(service.list_events(job))

            def list_assigned_node_ids():
                return re.findall(r"on the Ray node (\w+)", get_event_log())

            wait_until(lambda: "No Ray node has CPU=1 and GPU=0" in get_event_log())
            nodes = {node.node_id: node for node in (cluster.add_node(num_cpus=1, **NODE_OPTIONS) for _ in range(2))}
            wait_until(lambda: service.request("GET", f"{JOBS_PATH}/{job['id']}/checkpoints")["data"])
            assert not service.list_job_processes()

            active_node = nodes[list_assigned_node_ids()[0]]
            raylet = psutil.Process(active_node.all_processes["raylet"][0].process.pid)
            processes = [raylet, *raylet.children(recursive=True)]
            assert any("finetune.jobs.job_process" in process.cmdline() for process in processes)
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

            assert service.wait(job["id"])["fine_tuned_model"] == "placed:1"
            assert sorted(list_assigned_node_ids()) == sorted(nodes)
            assert "from its checkpoint" in get_event_log()
            assert get_event_log().count("No Ray node") == 1
            assert all(map(has_exited, processes))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
