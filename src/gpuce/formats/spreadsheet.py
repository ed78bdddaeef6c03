"""Text for a cell of a CSV file that someone will open in a spreadsheet."""

from __future__ import annotations


def inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and in some locales starts a cell at a semicolon."""
    cells = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text).split(";")
    return ";".join("'" + cell if cell.lstrip(' "').startswith(tuple("=+-@")) else cell for cell in cells)
