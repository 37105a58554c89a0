"""The executor's API for tools such as the `stepwell` command. Importing it does not load the driver.

`Store` reads and manages a store. `executor.api.session` runs steps in rounds, as a sweep does.
"""

from executor.api.store import Store, refresh_runs
from executor.config.settings import load_settings
from executor.cost.prices import Cost
from executor.errors import StoreError
from executor.gc.folders import Kind
from executor.gc.inventory import Inventory
from executor.gc.liveness import Roots
from executor.store.names import aliases, is_match, match_steps

__all__ = ["Cost", "Inventory", "Kind", "Roots", "Store", "StoreError", "load_settings", "refresh_runs"]
__all__ += ["aliases", "is_match", "match_steps"]
