"""The built-in steps. Each imports what it needs when it runs, so that building a graph stays light.

Their code is not hashed. Raise a step's `version` whenever a change alters its output by more than rounding,
and give a new argument a place in a dataclass, with `setting(omit_at=...)`, so that old results stay valid.
"""
