"""What the notebooks and the book's build need. Nothing here trains a model."""

import gc

# A chapter begins by importing PyTorch and its kin, which the usual 700 slows by a third.
gc.set_threshold(50_000)
