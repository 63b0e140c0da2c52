"""`ddpjobs explain`: collects a run's findings and puts them into words."""
