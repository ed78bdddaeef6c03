"""What `ls` shows on a terminal, and the rows that it has the daemon list."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from gpuce.api import calls
from gpuce.api.calls import JobFilter, ListingParams
from gpuce.api.listing import Listing, ListingRow
from gpuce.cli.jobtext import in_order
from gpuce.cli.listingtable import ListingTable, listing_table, paragraph
from gpuce.cli.output import tally
from gpuce.cli.terminal import screen_size
from gpuce.connections.base import Connection
from gpuce.model.errors import Refused
from gpuce.model.ordering import Ordering

# Plain `ls` shows so many unfinished rows at most, and so many that have ended even if the screen is full.
_MOST_UNFINISHED, _FEWEST_ENDED = 100, 5
# For the prompts before and after, and the line that counts the rest.
_SPARE_LINES = 4


class Overview:
    """Of the chosen jobs. A sweep is one row, unless the choice or the order may tell its jobs apart."""

    def __init__(self, connection: Connection, chosen: JobFilter, sort: str | None, shared: bool) -> None:
        self._connection, self._sort, self._shared = connection, sort, shared
        flat = bool(sort or chosen["states"] or chosen["name"] is not None or chosen["older_than"])
        self._params: ListingParams = {**calls.listing_params(chosen), "flat": flat}
        self._height = max(screen_size().lines - _SPARE_LINES, 1)

    def latest(self) -> list[str]:
        """What is unfinished, and as much of what has ended as the screen holds."""
        first = self._page(None, min(self._height, _MOST_UNFINISHED))
        rows = first["rows"]
        if first["next"] and sum(row["group"] == "ended" for row in rows) < _FEWEST_ENDED:
            if len(rows) < _MOST_UNFINISHED and all(row["group"] != "ended" for row in rows):
                rows += self._page(first["next"], _MOST_UNFINISHED - len(rows))["rows"]
            rows = [row for row in rows if row["group"] != "ended"] + self._page("ended", _FEWEST_ENDED)[
                "rows"
            ]
            rows = _once_each(rows)
        table = self._table(rows, first)
        unfinished = sum(row["group"] != "ended" for row in rows)
        shown = max(_rows_within(table, self._height), unfinished + _FEWEST_ENDED)
        return _cut(table, shown) + _the_rest(first, rows[:shown])

    def whole(self) -> list[str]:
        pages = list(every_page(self._connection, {**self._params, "every_host": True}))
        rows = _once_each(row for page in pages for row in page["rows"])
        return self._table(sorted_rows(rows, self._sort), pages[0]).lines()

    def screenful(self) -> list[str]:
        """For a watcher, who may well be there before the first result that is to be sorted by."""
        complaint: list[str] = []
        limit = min(self._height, calls.PAGE_SIZE)
        try:
            page = self._connection.call(calls.LISTING, {**self._params, "sort": self._sort, "limit": limit})
        except Refused as error:
            page, complaint = self._page(None, limit), paragraph(str(error))
        table = self._table(page["rows"], page)
        shown = _rows_within(table, self._height - len(complaint))
        if self._params == calls.listing_params():
            return _cut(table, shown) + _the_rest(page, page["rows"][:shown])
        more = ["and more"] if page["next"] or shown < len(page["rows"]) else []
        return _cut(table, shown) + more + complaint

    def _page(self, page: str | None, limit: int) -> Listing:
        return self._connection.call(calls.LISTING, {**self._params, "page": page, "limit": limit})

    def _table(self, rows: Sequence[ListingRow], first: Listing) -> ListingTable:
        sort_key = None if self._sort is None else Ordering(self._sort).key
        return listing_table(rows, first["sweep"], sort_key, self._shared)


def every_page(connection: Connection, params: ListingParams) -> Iterator[Listing]:
    following = None
    while True:
        page = connection.call(calls.LISTING, {**params, "page": following, "limit": connection.page_size})
        yield page
        if (following := page["next"]) is None:
            return


def sorted_rows(rows: Iterable[ListingRow], sort: str | None) -> list[ListingRow]:
    """Here, since the daemon would look at every job again for each page."""
    return list(rows) if sort is None else in_order(sort, ((row["job"], row) for row in rows if row["job"]))


def _once_each(rows: Iterable[ListingRow]) -> list[ListingRow]:
    """One that has ended between two pages is on both."""
    return list({row["id"]: row for row in rows}.values())


def _rows_within(table: ListingTable, height: int) -> int:
    room = height - len(table.above) - len(table.below)
    return sum(lines <= room for lines in accumulate(map(len, table.rows)))


def _cut(table: ListingTable, shown: int) -> list[str]:
    return table._replace(rows=table.rows[:shown]).lines()


def _the_rest(listing: Listing, shown: Sequence[ListingRow]) -> list[str]:
    left = Counter(listing["counts"])
    for row in shown:
        if row["sweep"]:
            left.subtract(row["sweep"]["counts"])
        elif row["job"]:
            left[row["job"]["state"]] -= 1
    return paragraph(f"and {tally(+left)}; `gpuce ls --all` lists every job") if +left else []
