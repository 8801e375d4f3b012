"""Models and data, from a user's words to tensors."""
