"""Settings, and `key=value` overrides of any dataclass."""
