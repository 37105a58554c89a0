"""Find the folders of a store that steps read as sources: by name, through a glob, or through links."""

import fnmatch
import glob
import os
from collections.abc import Collection, Iterator

from executor.store.files import local_path
from executor.store.records import Claim


def source_urls(claim: Claim) -> Iterator[str]:
    for location in claim.provenance.get("sources", ()):
        yield local_path(location) or location
        if local_path(location):  # The launch may have been made from another folder than this.
            yield os.path.join(claim.provenance.get("directory", ""), location)


def sourced_folders(urls: Collection[str], stores: Collection[str], folders: set[str]) -> set[str]:
    """Those of `folders`, which lie at the top of `stores`, that any of `urls` reads from.

    Their names end in a hash, so one is recognised wherever it stands in a path.
    """
    paths = [*urls, *_real_paths(list(filter(None, map(local_path, urls))))]
    found = folders.intersection(name for path in paths for name in path.split("/"))
    for url in filter(glob.has_magic, urls):
        for store in (store for store in stores if url.startswith(f"{store}/") and not local_path(store)):
            found.update(fnmatch.filter(folders, url.removeprefix(f"{store}/").partition("/")[0]))
    return found


def _real_paths(patterns: list[str]) -> set[str]:
    """Where the matches of `patterns` really lie, and where the links below them lead."""
    stack = [*patterns, *(path for pattern in patterns for path in glob.glob(pattern, recursive=True))]
    found = set()
    while stack:
        if (path := os.path.realpath(stack.pop())) not in found:
            found.add(path)
            for parent, folders, files in os.walk(path):
                stack += filter(os.path.islink, (f"{parent}/{name}" for name in folders + files))
    return found
