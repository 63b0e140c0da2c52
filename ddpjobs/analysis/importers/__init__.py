"""Makes a results file from the profiler traces, nvidia-smi CSV and NCCL logs of a job that ran without ddpjobs."""

from ddpjobs.analysis.importers.importing import import_logs

__all__ = ["import_logs"]
