"""The header of a table whose rows are lists of cells."""

import re
from collections.abc import Iterable, Sequence

from tfga.errors import InputError
from tfga.tasks.io.columns import ColumnSets, deduplicate_names, normalize_name

MAX_HEADER_LINE_NUMBER = 50


class Header:
    """Column names that satisfy `column_sets`."""

    def __init__(self, names: list[str], column_sets: ColumnSets, location: str) -> None:
        column_sets.validate_names(names, location)
        self.names = names
        # Spreadsheets pad every line to the widest, so unnamed columns at the end do not count.
        self.column_count = max(index for index, name in enumerate(names, 1) if name.strip())
        self.keys = deduplicate_names(names[: self.column_count])
        self._column_sets = column_sets
        self._normalized_names = set(map(normalize_name, names)) - {""}
        # Matches a casefolded cell that names a required column.
        name_patterns = (
            r"[\s_-]+".join(map(re.escape, column.split()))
            for column in column_sets.normalized_columns
        )
        self._name_pattern = re.compile(rf"[\s_-]*({'|'.join(name_patterns)})[\s_-]*")

    def accepts_cells(self, cells: list[str]) -> bool:
        """Whether `cells` reaches the required columns, and has no value beyond the last name."""
        if len(cells) < self.column_count:
            return self._column_sets.is_satisfied_by(self.names[: len(cells)])
        return not "".join(cells[self.column_count :]).strip()

    def is_repeated_by(self, cells: list[str]) -> bool:
        """Whether `cells` is the header of a concatenated file, with its columns in any order."""
        # Most rows end here, without the cost of normalizing each cell.
        if not any(map(self._name_pattern.fullmatch, map(str.casefold, cells))):
            return False
        if cells == self.names:
            return self.column_count > 1
        # One matching cell is no evidence: "text" can be a text or a label.
        match_count = len(self._normalized_names.intersection(map(normalize_name, cells)))
        return match_count > 1 and self._column_sets.is_satisfied_by(cells)


def create_missing_header_error(
    path: str, candidates: Iterable[tuple[str, Sequence[str]]], column_sets: ColumnSets
) -> InputError:
    """Describes the most likely header among `candidates`, which are locations with cells."""

    def score_candidate(candidate: tuple[str, Sequence[str]]) -> tuple[int, bool]:
        _, names = candidate
        return column_sets.count_matches(names), sum(bool(name.strip()) for name in names) > 1

    nonblank_candidates = (item for item in candidates if "".join(item[1]).strip())
    best_candidate = max(nonblank_candidates, key=score_candidate, default=None)
    if best_candidate is None:
        return InputError(
            f"{path} is empty, or its first {MAX_HEADER_LINE_NUMBER} lines are blank."
        )
    location, names = best_candidate
    return column_sets.create_missing_column_error(names, location)
