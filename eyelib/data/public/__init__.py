"""Readers of the public data sets, and their download."""
