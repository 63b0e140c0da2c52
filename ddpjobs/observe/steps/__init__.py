"""Turns the events of a rank's training thread into steps and phases."""
