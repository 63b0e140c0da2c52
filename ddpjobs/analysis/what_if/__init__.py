"""`--what-if`: predicts the speed of a run with one setting changed."""
