"""Words and columns for a terminal or a page."""

from collections.abc import Collection, Sequence

from lightning_data_kit.storage.files import redact


def printable(text: object) -> str:
    """Return a name or label on one line, without credentials or characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in redact(str(text)))


def printable_lines(text: str) -> str:
    """Make each line of a message `printable`."""
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    """Put a number before a noun, which becomes plural where it has to."""
    return f"{count:,} {noun}" + ("es" if noun.endswith(("x", "s")) else "s") * (count != 1)


def aligned(rows: Sequence[Sequence[object]], left: Collection[int] = (0,)) -> list[str]:
    """Set cells in columns: those of these numbers to the left, and the others to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    line = "  ".join(f"{{:{'<' if number in left else '>'}{width}}}" for number, width in enumerate(widths))
    return [line.format(*row).rstrip() for row in cells]
