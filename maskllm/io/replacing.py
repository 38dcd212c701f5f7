"""Replacing a command's earlier result with a new one, on a disk or in an object store.

Nothing of the earlier result is touched until the new one lies whole inside the same folder. Its files are
then moved into place, and if that is cut off, the next writer moves the rest.
"""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from maskllm.io import lease
from maskllm.io.export_manifest import MANIFEST
from maskllm.io.files import NEXT
from maskllm.io.storage import Location

_STALE = ".stale.json"  # written into the new result last: the earlier files that it does not replace


@contextmanager
def replacing(out: Location, replaceable: Callable[[Location], Collection[str]]) -> Iterator[Path]:
    """Hold `out` as its one writer, and give an empty local folder whose files go there if all succeeds.

    `replaceable` names the earlier result's files, and raises if the user's own work would be lost.
    """
    if not (out / NEXT / _STALE).exists():
        replaceable(out)  # before even the lease is written there
    with lease.writing(out):
        _move_in(out)
        try:
            with (out / NEXT).writing_folder() as folder:
                yield folder
                new = Location(folder).all_files()
            stale = [name for name in replaceable(out) if name not in new]  # the user may have been at work
            (out / NEXT / _STALE).write_bytes(json.dumps(stale).encode())
        finally:
            _move_in(out)


def _move_in(out: Location) -> None:
    if (listed := out / NEXT / _STALE).exists():
        new = {name: file for name, file in (out / NEXT).all_files().items() if name != _STALE}
        # The manifest first, so that a reader refuses the folder for as long as it is a mix of the two.
        for name in sorted(new, key=lambda name: (new[name].name != MANIFEST, name.endswith(".json"))):
            new[name].move(out / name)
        for name in out.all_files().keys() & set(json.loads(listed.read_bytes())):
            (out / name).delete()
            if (parent := Location(str(out / name).rpartition("/")[0])) != out and not parent.children():
                parent.delete()
    (out / NEXT).delete()
