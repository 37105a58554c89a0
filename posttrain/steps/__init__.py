"""The built-in steps and their estimates. Heavy imports wait until one runs, so building a graph is quick.

Their code is not hashed. Raise a step's `version` whenever a change alters its output by more than rounding.
Put a new argument in a dataclass, with `setting(omit_at=...)`, so that old results stay valid. Fixed figures
in estimates are from a 2-core machine; finished runs correct them.
"""
