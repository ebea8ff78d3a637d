"""Child processes: a native crash becomes a message, and memory goes back to the system."""

from pipeline.workers.client import JobError, Workers
from pipeline.workers.host import report_progress

__all__ = ["JobError", "Workers", "report_progress"]
