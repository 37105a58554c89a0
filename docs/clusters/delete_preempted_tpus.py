"""Delete one Ray cluster's preempted TPUs, given the cluster's YAML file. gcp-tpu.yaml runs it each minute.

Ray's autoscaler stops listing a preempted TPU, and so never deletes it. Until it is deleted, it uses quota.
"""

import sys
from pathlib import Path
from typing import Any

import yaml


def delete_preempted(nodes: Any, cluster: dict[str, Any]) -> None:
    provider = cluster["provider"]
    request = nodes.list(
        parent=f"projects/{provider['project_id']}/locations/{provider['availability_zone']}"
    )
    while request:
        page = request.execute()
        for node in page.get("nodes", []):
            is_ours = node.get("labels", {}).get("ray-cluster-name") == cluster["cluster_name"]
            if is_ours and node.get("state") == "PREEMPTED":
                print(f"Deleting {node['name']}", flush=True)
                nodes.delete(name=node["name"]).execute()
        request = nodes.list_next(request, page)


if __name__ == "__main__":
    from googleapiclient.discovery import build

    api = build("tpu", "v2").projects().locations().nodes()
    delete_preempted(api, yaml.safe_load(Path(sys.argv[1]).read_bytes()))
