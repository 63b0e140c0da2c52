"""`ddpjobs explain`: collects the findings of a run, and prints them."""
