"""Hugging Face model folders: supported families, dimensions, weights and adapters. Imports no JAX."""
