"""Replaces and deletes checkpoints safely: it tells the files that a save wrote from the user's, which must stay."""

import hashlib
import json
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_pipe.checkpoint.location import Location, known_location
from lightning_pipe.checkpoint.manifest import DATA_FILE, FORMAT, MANIFEST
from lightning_pipe.errors import PipeError

_HEAD = f'{{\n"format": "{FORMAT}"'.encode()  # even of a manifest that is damaged further on


def new_token() -> str:
    """A random suffix for the file names of one save.

    It includes a checksum, by which the files of a crashed save can later be told from the user's.
    """
    return _signed(secrets.token_hex(4))


def _signed(start: str) -> str:
    return start + hashlib.blake2b(start.encode(), digest_size=4, person=FORMAT.encode()).hexdigest()


def _is_signed(name: str) -> bool:
    token = name.rpartition("-")[2].partition(".")[0]
    return token == _signed(token[:8])


def _listed(folder: Location) -> set[str]:
    """The names of a checkpoint folder's files according to its manifest, or none if it is no checkpoint of ours."""
    if not (folder / MANIFEST).is_file():
        return set()
    text = (folder / MANIFEST).read()
    try:
        found = json.loads(text)
        return {MANIFEST, *filter(DATA_FILE.fullmatch, found["files"])} if found["format"] == FORMAT else set()
    except (ValueError, LookupError, TypeError):
        return {MANIFEST} if text.startswith(_HEAD) else set()


def is_sharded(folder: Location) -> bool:
    return bool(_listed(folder))


def has_folder_at(path: str) -> bool:
    """Whether a checkpoint folder of this package is at `path`. False for a URL that fsspec cannot open."""
    return (place := known_location(path)) is not None and is_sharded(place)


def sort_out(folder: Location) -> tuple[set[str], set[str]]:
    """Split the names in a folder into those that saves have written, finished or not, and the user's own."""
    names, listed = folder.names(), _listed(folder) | {(folder / MANIFEST).hidden("draft").name}
    own = {name for name in names if name in listed or (DATA_FILE.fullmatch(name) and _is_signed(name))}
    return own, names - own


def is_unfinished(folder: Location) -> bool:
    """Whether the folder has a save's data files but no manifest, as when a save to an object store was killed."""
    if not folder.is_folder():
        return False
    own, others = sort_out(folder)
    return bool(own) and not others and MANIFEST not in own


def check_target(target: Location, *, for_folder: bool) -> None:
    """Raise if saving to this path would destroy anything but a plain file, a link or an older checkpoint."""
    problem = None
    if not target.is_folder():
        if target.is_local and os.path.exists(target.path) and not target.is_file():
            problem = "is neither a file nor a folder"
    elif target.is_link():
        if not is_sharded(target):
            problem = "is a link to a folder that is no checkpoint"
    elif for_folder:
        if MANIFEST in sort_out(target)[1]:
            problem = f"has a {MANIFEST} that is not a checkpoint's"
    else:
        own, others = sort_out(target)
        if others or not own:
            holds = f"holds {_some(others)}" if others else "is no checkpoint"
            problem = f"is a folder that {holds}, and a single file would take its place"
    if problem is not None:
        raise PipeError(f"{target} {problem}. Nothing was changed. Give another path, such as {target / 'a.ckpt'}.")


def clear_leftovers(target: Location) -> None:
    """Delete the hidden temporary files that a killed save or deletion of this checkpoint has left beside it."""
    for purpose in ("partial", "removed"):
        target.hidden(purpose).delete()


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")


@contextmanager
def replacing(target: Location) -> Iterator[Location]:
    """A context for an atomic write. It yields a temporary path, which is renamed to `target` if the block succeeds."""
    target.parent.make_folder()
    draft = target.hidden("draft")
    try:
        draft.delete()
        yield draft
        check_target(target, for_folder=False)  # only now, since the write may have taken long
        draft.move_to(target)
    finally:
        with suppress(OSError):
            draft.delete()


def link(source: Location, target: Location) -> None:
    """Make `target` a symbolic link to `source`. Both are local."""
    if source.path != target.path:
        with replacing(target) as draft:
            try:
                os.symlink(os.path.relpath(source.path, target.parent.path), draft.path)
            except OSError:  # as Lightning does on a file system without links
                (shutil.copytree if source.is_folder() else shutil.copy)(source.path, draft.path)


def remove(target: Location) -> None:
    """Delete a checkpoint, in an order that leaves no half-deleted one looking valid after a crash.

    If it is a folder, files in it that no save has written are kept.
    """
    if target.is_link() or target.is_file():
        target.delete()
    elif target.is_folder():
        own, others = sort_out(target)
        if own and not others and target.is_local:
            target.move_to(hidden := target.hidden("removed"))
            hidden.delete()
            return
        for name in sorted(own, key=MANIFEST.__ne__):
            (target / name).delete()
        if others:
            warnings.warn(f"The folder {target} stays: no checkpoint has written {_some(others)}.", stacklevel=1)
        elif own:
            target.delete()
