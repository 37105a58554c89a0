"""The agent as a SkyPilot task."""

import os

from executor.backends.allocations.agent import serve

addresses = os.environ["SKYPILOT_NODE_IPS"].split()
serve(int(os.environ["SKYPILOT_NODE_RANK"]), len(addresses), addresses[0])
