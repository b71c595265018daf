"""The stored quality check of one assignment: whether it is still needed, and how it is kept."""

from datetime import UTC, datetime
from pathlib import Path

from pertoken import store
from pertoken.errors import StoreError
from pertoken.quality import stored
from pertoken.quality.check import Suite
from pertoken.records.quality import Replies, StoredCheck
from pertoken.results.answers import Verdict
from pertoken.results.quality import Verdicts
from pertoken.study.schedule import Assignment


class QualityCheck:
    def __init__(self, results: Path, assignment: Assignment) -> None:
        """The assignment has a quality plan, and has been matched with the stored set-ups."""
        assert assignment.quality
        self._plan, self._trial = assignment.quality, assignment.trial(assignment.scenarios[0])
        self.file = stored.check_file(results, self._trial)
        self._baseline = store.deployment_key(self._plan.baseline.deployment)
        # A later entry of the study may settle to the same deployment as the baseline.
        self._stored = old = _read(self.file)
        was_baseline = bool(old and old.is_baseline and old.baseline == self._baseline)
        self.is_baseline = was_baseline or self._plan.is_baseline(self._trial.deployment)

    @property
    def suite(self) -> Suite:
        return self._plan.suite(twice=self.is_baseline)

    @property
    def verdict(self) -> Verdict | None:
        return Verdicts().of(self.file)

    @property
    def is_finished(self) -> bool:
        """Whether the stored answers are all that this study asks for."""
        check = self._stored
        if not check or check.replies.error or check.suite != self._plan.suite_key:
            return False
        return bool(check.replies.again or not (self.is_baseline and check.replies.answers))

    def keep(self, replies: Replies) -> None:
        """Store the replies, unless they end in an error and the stored check got further."""
        old = self._stored
        further = old and (not old.replies.error or len(old.replies.answers) > len(replies.answers))
        if not (replies.error and further):
            date = datetime.now(UTC).isoformat(timespec="seconds")
            self._replace(self._record(replies, date, self._plan.suite_key))

    def update(self) -> None:
        """Store this study's baseline and tolerance with the answers of an earlier one."""
        if old := self._stored:
            self._replace(self._record(old.replies, old.date, old.suite))

    def _replace(self, new: StoredCheck) -> None:
        """A former baseline is kept, since variants that left the study are still judged by it."""
        old = self._stored
        if old and old.is_baseline and (new.baseline, new.suite) != (old.baseline, old.suite):
            stored.write(self.file.with_stem(f"{self.file.stem}_{old.baseline}_{old.suite}"), old)
        if new != old:
            stored.write(self.file, new)
            self._stored = new

    def _record(self, replies: Replies, date: str, suite: str) -> StoredCheck:
        return StoredCheck(
            baseline=self._baseline,
            is_baseline=self.is_baseline,
            tolerance=self._plan.settings.tolerance,
            host=self._trial.host,
            date=date,
            suite=suite,
            replies=replies,
        )


def _read(file: Path) -> StoredCheck | None:
    try:
        return stored.read(file, StoredCheck)
    except StoreError:
        return None
