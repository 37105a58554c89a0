"""The store, which holds all state. docs/store.md describes its format and commit protocol."""
