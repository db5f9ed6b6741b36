"""Measures programs."""
