"""Replacing a command's earlier result with a new one, on a disk or in an object store.

Nothing of the earlier result is touched until the new one lies whole inside the same folder. Its files are
then moved into place, and if that is cut off, the next writer moves the rest.
"""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from maskllm.io import lease
from maskllm.io.export_manifest import MANIFEST, files_under
from maskllm.io.files import is_partial
from maskllm.io.storage import Location

_NEXT = ".maskllm-next"
_STALE = ".stale.json"  # written into the new result last: the earlier files that it does not replace


@contextmanager
def replacing(out: Location, replaceable: Callable[[Location], Collection[str]]) -> Iterator[Path]:
    """Hold `out` as its one writer, and give an empty local folder whose files go there if all succeeds.

    `replaceable` names the earlier result's files, and raises if the user's own work would be lost.
    """
    if not (out / _NEXT / _STALE).exists():
        replaceable(out)  # before even the lease is written there
    with lease.writing(out):
        _move_in(out)
        try:
            with (out / _NEXT).writing_folder() as folder:
                yield folder
                new = files_under(Location(folder))
            stale = [name for name in replaceable(out) if name not in new]  # the user may have been at work
            (out / _NEXT / _STALE).write_bytes(json.dumps(stale).encode())
        finally:
            _move_in(out)


def require_ours(out: Location, marker: str) -> None:
    """Refuse a folder that cannot be written, or that holds something and not the file `marker`."""
    out.require_output(*([marker] if contents(out) else [_NEXT]))


def contents(folder: Location) -> list[Location]:
    """What a folder holds, but for what a writer leaves while it works and for a store's empty folders."""
    return [
        child
        for child in folder.children()
        if not is_working_file(child.name) and (folder.is_local or not child.is_folder() or child.size())
    ]


def is_working_file(name: str) -> bool:
    return name in (lease.FILE_NAME, _NEXT) or is_partial(name)


def _move_in(out: Location) -> None:
    if (listed := out / _NEXT / _STALE).exists():
        new = {name: file for name, file in files_under(out / _NEXT).items() if name != _STALE}
        # The manifest first, so that a reader refuses the folder for as long as it is a mix of the two.
        for name in sorted(new, key=lambda name: (new[name].name != MANIFEST, name.endswith(".json"))):
            new[name].move(out / name)
        for name in files_under(out).keys() & set(json.loads(listed.read_bytes())):
            (out / name).delete()
            if (parent := Location(str(out / name).rpartition("/")[0])) != out and not parent.children():
                parent.delete()
    (out / _NEXT).delete()
