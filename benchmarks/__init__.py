"""eyelib beside the plain way of doing the same work. `make bench` runs it."""
