"""Losses, smooth norms, selections and searches that several methods use."""
