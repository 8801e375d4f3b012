"""What every method shares: the problem, the loop and the verdict."""
