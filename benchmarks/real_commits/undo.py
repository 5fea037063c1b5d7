"""Undo real ExecuTorch commits in a copy of the installed package. The TOML files in this folder list the commits."""

import contextlib
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slips import replaced

GROUPS = ("tuning", "held_back", "harmless", "gap")


class Commit(NamedTuple):
    """A commit and how to undo it. Without `files` and `edits`, its whole diff of the backends' code is reversed."""

    hash: str
    flow: str
    what: str
    files: Sequence[str] = ()  # reverse the diff of only these
    edits: Sequence[dict[str, str]] = ()  # then replace `old` with `new` in `file`, which is new if `old` is empty


def load(group: str) -> list[Commit]:
    """Read the commits of one of the `GROUPS`."""
    text = Path(__file__).with_name(f"{group}.toml").read_text(encoding="utf-8")
    return [Commit(**table) for table in tomllib.loads(text)["commit"]]


@contextlib.contextmanager
def undone(commit: Commit, checkout: Path | str, copy: Path) -> Iterator[None]:
    """Undo a commit in `copy`, a folder from `slips.copy_of_executorch`, and restore the files afterwards."""
    package = copy / "executorch"
    with contextlib.ExitStack() as stack:
        for file, text in texts_before(commit, checkout, package).items():
            stack.enter_context(replaced(package / file, text))
        yield


def texts_before(commit: Commit, checkout: Path | str, package: Path) -> dict[str, str | None]:
    """Return the text of each file that the undo changes, or None for a file that it deletes."""
    files = commit.files if commit.files or commit.edits else _changed_files(commit, checkout)
    texts = _reversed(commit, checkout, package, files) if files else {}
    for edit in commit.edits:
        file = edit["file"]
        path = package / file
        text = texts.get(file) or (path.read_text(encoding="utf-8") if edit["old"] else "")
        if text.count(edit["old"]) != 1:
            raise ValueError(f"cannot undo {commit.hash}: {edit['old']!r} is not in {file} exactly once")
        texts[file] = text.replace(edit["old"], edit["new"])
    return texts


def _changed_files(commit: Commit, checkout: Path | str) -> list[str]:
    """List the Python files under backends/ that a commit changed, without the tests."""
    names = _git(checkout, "diff-tree", "-r", "--name-only", f"{commit.hash}^", commit.hash, "--", "backends")
    return [name for name in names.splitlines() if name.endswith(".py") and "/test/" not in name]


def _reversed(commit: Commit, checkout: Path | str, package: Path, files: Sequence[str]) -> dict[str, str | None]:
    """Apply a commit's diff in reverse to temporary copies of the files, and return their texts."""
    patch = _git(checkout, "diff-tree", "-p", commit.hash, f"{commit.hash}^", "--", *files)
    with tempfile.TemporaryDirectory() as folder:
        paths = {file: Path(folder, file) for file in files}
        for file, path in paths.items():
            if (package / file).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes((package / file).read_bytes())
        _git(folder, "init", "--quiet")  # Inside another repository, `git apply` would skip the files.
        _git(folder, "apply", "-C1", "-", stdin=patch)  # The release is newer, so ask for only one line of context.
        return {file: path.read_text(encoding="utf-8") if path.exists() else None for file, path in paths.items()}


def _git(folder: Path | str, *arguments: str, stdin: str = "") -> str:
    """Run git in a folder, and return its output."""
    done = subprocess.run(["git", "-C", folder, *arguments], input=stdin, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"git {' '.join(arguments)} failed: {done.stderr.strip()}")
    return done.stdout
