"""The named studies that fill `results/`, and the verdicts that rest on them."""
