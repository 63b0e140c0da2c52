"""`ddpjobs doctor`: checks this machine, and then a cluster by a short job. `examination.py` leads."""
