"""Records: the versioned JSON files that say what a folder of ours holds."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from maskllm.errors import UserError
from maskllm.io.files import check_version
from maskllm.io.storage import Location


@contextmanager
def reading(file: Location, newest: int, fix: str) -> Iterator[tuple[dict[str, Any], int]]:
    """Give a record's fields and its version. One that the block misses or cannot use is damage."""
    try:
        fields = {**json.loads(file.read_bytes())}
        version = check_version(str(file), fields.pop("version", None), newest)
        yield fields, version
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}. Check the path.") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} is damaged, or is not maskllm's ({error}). {fix}") from error


def write(file: Location, version: int, fields: Mapping[str, Any]) -> None:
    file.write_bytes((json.dumps({"version": version, **fields}, indent=1) + "\n").encode())


def require_made_from(
    place: Location, what: str, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """Refuse to add to `what` a folder holds, unless all that shaped it is the same. The keys are flags."""
    for flag, value in given.items():
        if stored.get(flag) != value:
            raise UserError(f"{place} holds {what} made with another {flag}. Choose another --out.")
