"""Child processes: a native crash becomes a message, and memory goes back to the system."""

from modelkiln.stages.children.client import JobError, JobRunner, blaming_input
from modelkiln.stages.children.host import report_progress

__all__ = ["JobError", "JobRunner", "blaming_input", "report_progress"]
