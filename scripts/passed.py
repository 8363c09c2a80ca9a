"""A record of the slow checks that have passed, in the user's cache folder.

An entry is named by a hash of all that its check depends on. Paths count from the repository's
root, so a clone in another folder shares the entries.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardgrad", "passed")


@cache
def digest(path: str, _changed_at: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class Check:
    """`words` are the tool's version and its arguments. `files` are all the files that it reads."""

    def __init__(self, words: Iterable[str], files: Iterable[str | Path]) -> None:
        self.words = list(words)
        self.files = [os.path.realpath(file) for file in dict.fromkeys(files)]
        self.entry = self.entry_now()

    def entry_now(self) -> Path:
        files = [f"{file} {digest(file, os.stat(file).st_ctime_ns)}" for file in self.files]
        text = "\0".join([*self.words, *files]).replace(str(ROOT), "<root>")
        return FOLDER / hashlib.sha256(text.encode()).hexdigest()

    def has_passed(self) -> bool:
        return self.entry.exists()

    def run(self, passes: Callable[[], bool]) -> bool:
        if not passes():
            return False
        # If a file was edited meanwhile, nothing says which of its versions passed.
        if self.entry_now() == self.entry:
            FOLDER.mkdir(parents=True, exist_ok=True)
            self.entry.touch()
        return True
