"""The executor's API for tools such as the `stepwell` command. Importing it does not load the driver.

`Store` reads and manages a store. `plans`, `config` and `session` serve commands that start launches.
"""

from executor.api.logs import LogChunk
from executor.api.members import MemberStatus, member_statuses
from executor.api.store import Store, refresh_runs
from executor.config.settings import Settings, load_settings
from executor.cost.prices import Cost
from executor.errors import StoreError
from executor.gc.folders import OPTIONAL, Kind
from executor.gc.inventory import Inventory
from executor.gc.liveness import Roots
from executor.gc.versions import Unfinished
from executor.store.derived import Derived
from executor.store.digests import digest
from executor.store.files import local_path
from executor.store.names import aliases, is_match, match_steps
