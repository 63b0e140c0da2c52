"""To be deleted once ddpjobs/__init__.py imports ddpjobs.launch.sweep."""

from ddpjobs.launch.sweep import Sweep

__all__ = ["Sweep"]
