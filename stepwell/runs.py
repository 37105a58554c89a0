"""Where a store meets the analysis package: its runs are brought up to date before they are read."""

from executor.store.files import local_path, open_files
from executor.store.ledger import Ledger
from executor.tracking.runs import refresh_runs


def refresh(source: str) -> None:
    """Does nothing unless `source` is a store."""
    folder = open_files(source).local("") if local_path(source) else None
    if folder is None or folder.is_dir():
        ledger = Ledger.open(source)
        if ledger.exists():
            refresh_runs(ledger)
