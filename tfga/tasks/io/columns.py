"""Matching column names, ignoring case, spaces, `_` and `-`."""

from collections.abc import Iterable, Sequence

from tfga.errors import InputError


def normalize_name(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").split()).casefold()


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Numbers the repetitions of a name, so that each column has a key of its own.

    >>> deduplicate_names(["note", "", "note", "", "note.1"])
    ['note', '', 'note.2', '.1', 'note.1']
    """
    reserved_names = set(names)
    last_suffixes: dict[str, int] = {}
    unique_names = []
    for name in names:
        unique_name = name
        if name in last_suffixes:
            while unique_name in reserved_names:
                last_suffixes[name] += 1
                unique_name = f"{name}.{last_suffixes[name]}"
        last_suffixes.setdefault(name, 0)
        unique_names.append(unique_name)
    return unique_names


def format_names(names: Iterable[str]) -> str:
    """Quotes the first 20 of `names`, for a message."""
    entries = [repr(name[:40]) for name in names]
    return ", ".join([*entries[:20], "..."] if len(entries) > 20 else entries)


class ColumnSets:
    """Alternative sets of columns, of which a table must have one in full."""

    def __init__(self, column_sets: Sequence[Sequence[str]]) -> None:
        self._column_sets = column_sets
        self._normalized_sets = [set(map(normalize_name, columns)) for columns in column_sets]
        self.normalized_columns: set[str] = set().union(*self._normalized_sets)

    def count_matches(self, names: Iterable[str]) -> int:
        return len(self.normalized_columns.intersection(map(normalize_name, names)))

    def is_satisfied_by(self, names: Iterable[str]) -> bool:
        normalized_names = set(map(normalize_name, names))
        return any(columns <= normalized_names for columns in self._normalized_sets)

    def validate_names(self, names: Sequence[str], location: str) -> None:
        """Raises an InputError unless `names` has each column of some set, and only once."""
        normalized_names = [normalize_name(name) for name in names]
        present_sets = [
            columns for columns in self._normalized_sets if columns.issubset(normalized_names)
        ]
        if not present_sets:
            raise self.create_missing_column_error(names, location)
        for column in sorted(set().union(*present_sets)):
            if normalized_names.count(column) > 1:
                raise InputError(f"{location}: two columns are called {column!r}.")

    def create_missing_column_error(self, names: Sequence[str], location: str) -> InputError:
        expected = ", or ".join(" and ".join(map(repr, columns)) for columns in self._column_sets)
        found = format_names(names)
        if len(self._column_sets) > 1:
            return InputError(f"{location}: expected the columns {expected}. Found: {found}.")
        normalized_names = set(map(normalize_name, names))
        missing_column = next(
            column
            for column in self._column_sets[0]
            if normalize_name(column) not in normalized_names
        )
        return InputError(
            f"{location}: there is no column {missing_column!r}. Found: {found}. "
            f"Expected: {expected}."
        )
