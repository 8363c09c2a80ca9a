"""Prints unicode_widths.inc, from the Unicode database that comes with Python."""

import itertools
import sys
import textwrap
import unicodedata
from collections.abc import Iterator


def columns(code: int) -> int:
    character = chr(code)
    is_hangul_vowel_or_final = 0x1160 <= code <= 0x11FF or 0xD7B0 <= code <= 0xD7FF
    is_mark = unicodedata.category(character) in ("Mn", "Me", "Cf") and character != "\xad"
    if is_mark or is_hangul_vowel_or_final:
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def changes() -> Iterator[str]:
    """An unassigned code point counts as the one before it, which keeps the table short."""
    assigned = (c for c in range(sys.maxunicode + 1) if unicodedata.category(chr(c)) != "Cn")
    for width, codes in itertools.groupby(assigned, columns):
        yield f"{{0x{next(codes):X},{width}}},"


if __name__ == "__main__":
    print(f"// Made by unicode_widths.py, from Unicode {unicodedata.unidata_version}.")
    print("// clang-format off")
    print(textwrap.fill(" ".join(changes()), 100))
