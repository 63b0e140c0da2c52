"""`--what-if`: predicts the speed of a run with some settings changed."""
