"""What the command line does with finished runs: compare them, report one, and predict with it."""
