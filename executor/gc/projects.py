"""Tell this project's steps from those of other projects that share the store."""

import os
import subprocess
from collections.abc import Collection

from executor.store.launches import read_launches
from executor.store.ledger import Ledger
from executor.store.records import Claim

_EXPERIMENT_SUFFIXES = (".py", ".yaml", ".yml")


def used_by_others(ledger: Ledger, claims: Collection[Claim], folders: Collection[str]) -> set[str]:
    """The hashes that another project made, or found cached. This project's experiments are in `folders`."""
    ours = set(map(os.path.realpath, folders))
    uses = [(claim.provenance, [claim.hash]) for claim in claims]
    uses += [({"directory": launch.directory}, list(launch.steps)) for launch in read_launches(ledger)]
    origins = [(_folder(provenance), (provenance.get("git") or {}).get("commit")) for provenance, _ in uses]
    elsewhere = {it for it in {folder for folder, _ in origins} if it and os.path.realpath(it) not in ours}
    # Containers give different projects one path, such as /workspace.
    unknown = _unknown_commits({commit for _, commit in origins if commit}, ours)
    return {
        hash
        for (folder, commit), (_, hashes) in zip(origins, uses, strict=True)
        if folder in elsewhere or commit in unknown
        for hash in hashes
    }


def _folder(provenance: dict) -> str:
    """The folder of the script or sweep file that was launched, or else the working directory."""
    file = next((word for word in provenance.get("command", ()) if word.endswith(_EXPERIMENT_SUFFIXES)), "")
    return os.path.join(provenance.get("directory", ""), os.path.dirname(file))


def _unknown_commits(commits: set[str], folders: Collection[str]) -> set[str]:
    for folder in folders if commits else ():
        command = ["git", "-C", folder, "cat-file", "--batch-check"]
        try:
            found = subprocess.run(command, input="\n".join(commits), capture_output=True, text=True).stdout
        except OSError:
            break
        commits = commits - {line.split()[0] for line in found.splitlines() if " commit " in line}
    return commits
