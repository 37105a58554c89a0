"""Helpers that `executor`, `analysis` and `stepwell` share. Not a public API, and it imports none of them."""
