"""Every patch of torch. `features` lists the names that they need, and `wrapping` contains their faults."""
