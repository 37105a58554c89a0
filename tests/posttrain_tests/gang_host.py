"""One of two hosts under `jax.distributed`: python -m tests.posttrain_tests.gang_host FOLDER RANK PORT

It makes each call in FOLDER/calls.pickle twice: left alone in shared folders, as on a disk, and stopped
at every chance in folders that the other host cannot see, as on a bucket.
"""

import pickle
import sys
from pathlib import Path

import jax
from jax.experimental.multihost_utils import sync_global_devices

from tests.posttrain_tests.stand_in import Context

if __name__ == "__main__":
    folder, rank, address = Path(sys.argv[1]), int(sys.argv[2]), f"127.0.0.1:{sys.argv[3]}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    finished = {
        name: [
            Context(folder / f"{name}-{alone}", not alone, rank, 2, alone, sync_global_devices).run(*call)
            for alone in (True, False)
        ]
        for name, call in pickle.loads((folder / "calls.pickle").read_bytes()).items()
    }
    if rank == 0:
        (folder / "finished.pickle").write_bytes(pickle.dumps(finished))
