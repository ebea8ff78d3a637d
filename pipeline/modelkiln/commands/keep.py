"""`keep` shows or sets how many earlier versions a repository keeps."""

from pathlib import Path

from modelkiln.commands import StrPath
from modelkiln.reports.describe import describe_deletions
from modelkiln.reports.report import Report
from modelkiln.repository.keeping import read_keep
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import InputError


def keep(path: StrPath, name: str, count: int | None = None) -> Report:
    """Sets how many earlier versions of a variant are kept, and deletes those beyond that.

    Without `count`, it only tells the number.
    """
    if count is not None and count < 0:
        raise InputError(f"cannot keep {count} versions; give 0 or more")
    repository = Repository(Path(path))
    location = repository.locate(name)
    deleted = [] if count is None else repository.set_keep(location, count)
    now = read_keep(repository.root, location)
    who = "as set here" if now.by_owner else "or more if a publisher's recipe asks for more"
    line = f"Keeps {now.count} earlier version{'s' * (now.count != 1)}, {who}"
    made = describe_deletions(location, deleted, line)
    return Report(artifacts=[made.model_copy(update={"keep": now.count})])
