"""Makes a results file from what a job that ran without ddpjobs left behind."""

from ddpjobs.analysis.importers.importing import import_logs

__all__ = ["import_logs"]
