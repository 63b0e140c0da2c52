"""`ddpjobs doctor`: checks this machine, and then the cluster with a short job. Start reading at `main.py`."""
