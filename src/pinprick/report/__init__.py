"""Figures and HTML, from a stored run or a result alone."""
