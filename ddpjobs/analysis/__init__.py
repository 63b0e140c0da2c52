"""Afterwards: where the time and energy went, what to change, and what that would gain."""
