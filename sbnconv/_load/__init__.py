"""Holds a class at the path that saved models record."""
