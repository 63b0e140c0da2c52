"""`ddpjobs report`: one HTML page that needs no network and runs no script."""

from ddpjobs.analysis.report.page import write_report

__all__ = ["write_report"]
