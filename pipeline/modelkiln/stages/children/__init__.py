"""Runs jobs in child processes, so that a crash is only an error and their memory is freed."""

from modelkiln.stages.children.client import JobError, JobRunner, LibraryError, blaming_input
from modelkiln.stages.children.host import begin_step, report_progress

__all__ = [
    "JobError",
    "JobRunner",
    "LibraryError",
    "begin_step",
    "blaming_input",
    "report_progress",
]
