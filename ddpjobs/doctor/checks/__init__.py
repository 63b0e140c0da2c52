"""The doctor's checks. Each turns what a probe measured into a result with a fix.

Add a check of this machine to local.py, and a check of the nodes to job.py.
"""
