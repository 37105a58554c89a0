"""Hugging Face model folders: the families and their architectures, weights and adapters. Imports no JAX."""
