"""Finding the columns of `sacct --parsable2`, which escapes neither a `|` nor a line break in a job's text."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpuce.accounting.logs.format import LONGEST_RECORD, Damaged

_FREE_TEXT = {
    *("JobName", "Comment", "AdminComment", "SystemComment", "Constraints", "Container", "Extra", "Licenses"),
    *("StdErr", "StdIn", "StdOut", "SubmitLine", "WCKey", "WorkDir"),
}
# Columns whose form shows where they are, however many a job's text has added before them.
_FORMS = {
    name: re.compile(form)
    for names, form in {
        "JobID JobIDRaw": r"\d\S*",
        "Submit Eligible Start End": r"\d{4}[-\d][-\d:T+. ]*|None|Unknown",
        "Elapsed TotalCPU Suspended CPUTime SystemCPU UserCPU": r"[-\d]+:[\d:.]+|INVALID",
        "ElapsedRaw CPUTimeRAW AllocCPUS NCPUS": r"[\d.]+",
        "UID GID": r"\d*",
        "ExitCode": r"\d+:\d+",
        "State": r"[A-Z_]+( by \d+)?",
        "AllocTRES ReqTRES": r"(\S+=\S+)?",
        "User Partition": r"\S*",
    }.items()
    for name in names.split()
}
_ONE_LINE = re.compile(".*")
# What the remains of a row have, and a line of a job's text is unlikely to: an id, a time or an allocation.
_OF_A_ROW = re.compile(r"^\d[\w+.]*\||\|\d{4}-\d\d-\d\dT|\|\d{10}\b|\bcpu=\d|\bgres/gpu")
_MOST_LINES = 10_000

Values = dict[str, str]


class _Stretch(NamedTuple):
    """Neighbouring columns with no free text among them. Their shift is how many surplus cells come before."""

    start: int
    forms: list[re.Pattern[str]]

    def fits(self, cells: Sequence[str], shift: int) -> bool:
        return all(form.fullmatch(cells[at]) for at, form in enumerate(self.forms, self.start + shift))


class SacctTable:
    """Makes rows of the lines under one header. Each comes with the number of its first line."""

    def __init__(self, columns: list[str], wanted: Collection[str]) -> None:
        self.columns = columns
        self.wanted = {name: place for place, name in enumerate(columns) if name in wanted}
        self._free = [place for place, name in enumerate(columns) if name in _FREE_TEXT]
        forms = [_FORMS.get(name, _ONE_LINE) for name in columns]
        bounds = zip([-1, *self._free], [*self._free, len(columns)], strict=True)
        # The first and the last may be empty.
        self.stretches = [_Stretch(after + 1, forms[after + 1 : before]) for after, before in bounds]
        # The first line of a longer row may have as many cells as the header, but not these in their places.
        after_text = list(enumerate(forms))[min(self._free, default=len(forms)) :]
        self._telling = [(place, form) for place, form in after_text if not form.fullmatch("")]
        self._unfinished: _SacctRow | None = None
        self._lines: list[tuple[int, str]] = []
        self._length = 0
        self._latest: Values = {}
        # For how many jobs a `|` or a line break was taken to be part of the text, and the last of them.
        self.searched = 0
        self._counted: str | None = None

    def plain(self, cells: list[str]) -> Values | None:
        """The row of a line that needs no searching, as nearly all do."""
        if len(cells) != len(self.columns) or self._lines:
            return None
        for place, form in self._telling:
            if not form.fullmatch(cells[place]):
                return None
        self._latest = dict(zip(self.columns, cells, strict=False))
        return self._latest

    def add(self, number: int, line: str, cells: list[str]) -> Iterator[tuple[int, Values | Damaged]]:
        """A line that is a row by itself is never taken to complete another, which may have been cut off."""
        row = _SacctRow(self, cells)
        if self._free and row.is_whole():
            yield from self.finish()
        elif self._unfinished:
            row = self._unfinished
            row.add_line(cells)
        elif line[0] == "#" and self.columns[0] not in _FREE_TEXT:
            return
        self._unfinished = row
        self._lines.append((number, line))
        self._length += len(line)
        if self._free and row.is_whole():
            if not isinstance(values := row.values(), Damaged):
                self._latest = values
                if len(self._lines) > 1 or len(cells) > len(self.columns):
                    self._count_latest()
            yield self._forget()[0][0], values
        elif (
            not (self._free and row.may_go_on())
            or len(self._lines) > _MOST_LINES
            or self._length > LONGEST_RECORD
        ):
            yield from self.finish()

    def finish(self) -> Iterator[tuple[int, Values | Damaged]]:
        """Gives up the lines that have made no row."""
        # With -p, the header ends in a `|`.
        text_at_an_end = {self.columns[0], self.columns[-1] or self.columns[-2]} & _FREE_TEXT
        for number, line in self._forget():
            cells = line.rstrip().split("|")
            if text_at_an_end and not _OF_A_ROW.search(line):
                self._count_latest()
            elif len(cells) == len(self.columns):
                # Reading its values tells best what is wrong with them.
                yield number, dict(zip(self.columns, cells, strict=True))
            else:
                yield number, Damaged(f"it has {len(cells)} columns, and the header has {len(self.columns)}")

    def _count_latest(self) -> None:
        """A job's steps follow it, and count as one with it."""
        job = (self._latest.get("JobID") or self._latest.get("JobIDRaw", "")).partition(".")[0]
        self.searched += job != self._counted
        self._counted = job

    def _forget(self) -> list[tuple[int, str]]:
        lines, self._lines, self._unfinished, self._length = self._lines, [], None, 0
        return lines


class _SacctRow:
    """The cells of one or more lines, which may come to make a row."""

    def __init__(self, table: SacctTable, cells: list[str]) -> None:
        self._table = table
        self._cells = list(cells)
        # The least shift of each stretch that has been found, and the next to try.
        self._least = [0]
        self._shift = 0

    def may_go_on(self) -> bool:
        """Whether it is right as far as its first free text."""
        first = self._table.stretches[0]
        return len(self._cells) > len(first.forms) and first.fits(self._cells, 0)

    def add_line(self, cells: list[str]) -> None:
        # Text is never read, so it is enough to note that the cell has a line break.
        self._cells[-1:] = ["\n", *cells[1:]]

    def is_whole(self) -> bool:
        stretches, surplus = self._table.stretches, self._surplus()
        while len(self._least) < len(stretches) - 1 and self._shift <= surplus:
            if stretches[len(self._least)].fits(self._cells, self._shift):
                self._least.append(self._shift)
            else:
                self._shift += 1
        return self._shift <= surplus and self.may_go_on() and stretches[-1].fits(self._cells, surplus)

    def values(self) -> Values | Damaged:
        """Of a whole row. Every place where a stretch fits is tried, since text can look like a column."""
        first, *middle, last = self._table.stretches
        most = self._surplus()
        values = dict(self._read(first, 0) + self._read(last, most))
        for stretch, least in zip(middle[::-1], self._least[:0:-1], strict=True):
            shifts = [shift for shift in range(least, most + 1) if stretch.fits(self._cells, shift)]
            most = shifts[-1]
            readings = {self._read(stretch, shift) for shift in shifts}
            # `||` in text makes empty cells, which fit many a column.
            one, *others = [reading for reading in readings if any(dict(reading).values())] or readings
            if others:
                name = min(set(one) - set(others[0]))[0]
                return Damaged(
                    f"a `|` in the job's text leaves its {name} in doubt; ask sacct for no free text"
                )
            values.update(one)
        return values

    def _surplus(self) -> int:
        return len(self._cells) - len(self._table.columns)

    def _read(self, stretch: _Stretch, shift: int) -> tuple[tuple[str, str], ...]:
        places = range(stretch.start, stretch.start + len(stretch.forms))
        return tuple(
            (name, self._cells[at + shift]) for name, at in self._table.wanted.items() if at in places
        )
