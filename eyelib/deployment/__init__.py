"""Chapter 6's federation across machines, on Flower's own SuperLink and SuperNodes."""
