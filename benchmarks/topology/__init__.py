"""How often `fit` finds the true Betti numbers, and what that costs. Run `python -m benchmarks.topology`."""
