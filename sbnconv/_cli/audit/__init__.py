"""Runs `sbnconv audit` on each of its paths, and shows the results in the terminal or on a page."""
