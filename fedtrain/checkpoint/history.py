"""The metrics of every round so far, held compactly."""

import dataclasses
import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

Row = dict[str, Any]

HISTORY = "history.jsonl"

_BLOCK_BYTES = 2**16
_BLANK = "null,"
_MANY_COLUMNS = 200
_BLANKS = re.compile(r"(?:null,)*+")
_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode_from = json.JSONDecoder().raw_decode


@dataclasses.dataclass(frozen=True, repr=False)
class History:
    """An immutable list of rows, each a line that holds a JSON array of values.

    A longer history shares its full blocks with the one that it came from, so adding a row costs
    the same however many came before, and a save has nothing to copy. A row may fill few of many
    columns, so no step looks at blank cells one by one.
    """

    columns: tuple[str, ...] = ()  # In order of first appearance.
    blocks: tuple[bytes, ...] = ()  # Each of whole lines.
    # Each column's place. Longer histories add to this very dict.
    _places: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)

    def with_row(self, row: Mapping[str, Any]) -> "History":
        columns, blocks, places = self.columns, self.blocks, self._places
        if len(places) != len(columns):
            places = {name: place for place, name in enumerate(columns)}
        if new := tuple(name for name in row if name not in places):
            places.update(zip(new, range(len(columns), len(columns) + len(new)), strict=True))
            columns += new
        parts, reached = [], 0
        for place, value in sorted((places[name], value) for name, value in row.items()):
            parts.append(_BLANK * (place - reached) + _encode(value))
            reached = place + 1
        line = f"[{','.join(parts)}]\n".encode()
        if blocks and len(blocks[-1]) < _BLOCK_BYTES:
            return History(columns, (*blocks[:-1], blocks[-1] + line), places)
        return History(columns, (*blocks, line), places)

    def without_last_row(self, num_columns: int) -> "History":
        """`num_columns` is how many there were before that row."""
        text = b"".join(self.blocks)
        return History(self.columns[:num_columns], (text[: text.rfind(b"\n", 0, -1) + 1],))

    def __iter__(self) -> Iterator[Row]:
        """Yields the rows without their blank cells."""
        for block in self.blocks:
            for line in io.BytesIO(block):
                if len(self.columns) > _MANY_COLUMNS:
                    cells = self._filled_cells(line.decode())
                else:
                    cells = zip(self.columns, json.loads(line), strict=False)
                yield {name: value for name, value in cells if value is not None}

    def _filled_cells(self, line: str) -> Iterator[tuple[str, Any]]:
        place, position = 0, 1
        while position < len(line) - 2:
            start = _BLANKS.match(line, position).end()  # type: ignore[union-attr]
            place += (start - position) // len(_BLANK)
            value, end = _decode_from(line, start)
            yield self.columns[place], value
            place, position = place + 1, end + 1

    def __bool__(self) -> bool:
        return any(self.blocks)
