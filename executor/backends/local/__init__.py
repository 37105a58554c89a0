"""Worker processes on this machine."""

from executor.backends.local.pool import LocalBackend

__all__ = ["LocalBackend"]
