"""Asking before finished work is redone, and answering `stepwell why`, `keep` and `gc --keep`."""
