"""The store, which is the only state there is. docs/store.md describes its format and commit protocol."""
