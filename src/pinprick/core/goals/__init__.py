"""The goals other than the top class, one in each file. `core/goal.py` says what a goal is."""
