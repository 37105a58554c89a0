"""The `stepwell` command and the sweep driver, which join the executor to the analysis package."""

TYPE_CHECKING = False  # Importing `typing` would slow `stepwell --help`.

if TYPE_CHECKING:
    from stepwell.sweep.script import SweepMember, SweepResult, run_sweep
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
        from stepwell.sweep import script

        return getattr(script, name)


__all__ = ["SweepMember", "SweepResult", "run_sweep"]
