"""Drawn data sets, whose truth is known."""
