"""What can be learnt from an attack's results: where they fall, and whether they can be detected."""
