"""The doctor's checks. Each turns what a probe measured into a result with a fix."""
