"""The benchmarks. Each is a function of a scratch folder and the rounds, and returns whether it met its target."""
