"""A run's results as the quantities that findings, what-ifs and reports use."""
