"""Unpack the package beside this file, and run an agent from it: python start.py MODULE ALLOCATION

This file is copied into a kit, and runs where Stepwell may not be installed.
"""

import runpy
import sys
import tempfile
import zipfile
from pathlib import Path

if __name__ == "__main__":
    kit, (module, id) = Path(__file__).parent, sys.argv[1:]
    with tempfile.TemporaryDirectory(prefix="stepwell-", ignore_cleanup_errors=True) as folder:
        with zipfile.ZipFile(kit / "package.zip") as package:
            for entry in package.infolist():
                Path(package.extract(entry, folder)).chmod(entry.external_attr >> 16)
        sys.path.insert(0, str(Path(folder).resolve()))
        sys.argv[1:] = [str(kit), id]
        runpy.run_module(module, run_name="__main__")
