"""One way to read and write files, whether they are in a local folder or in an object store."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from maskllm.errors import UserError
from maskllm.io import files
from maskllm.io.digest import digest
from maskllm.io.object_cache import cached
from maskllm.io.scratch import Scratch

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_CHUNK, _CACHED = 16 << 20, 1 << 20  # bytes read at once: from a store, or what the CPU's cache holds
_LARGEST_COPY = 5 << 30  # bytes that S3 copies in one request


class StoreError(UserError, OSError):
    """An object store that cannot be reached, or that refuses us. It may be worth another try."""


class Stamp(NamedTuple):
    """Changes whenever a file is written or replaced. The times are in nanoseconds."""

    size: int
    modified: int
    changed: int = 0  # unlike the other time, no program can set this back


def is_url(text: str | os.PathLike[str]) -> bool:
    return _URL.match(str(text)) is not None


class Location:
    """A file or folder, named by a path or by an `s3://` or `gs://` URL. It holds only that name."""

    def __init__(self, where: str | os.PathLike[str] | Location) -> None:
        text = str(where)
        match = _URL.match(text)
        scheme, path = (match[1].lower(), match[2]) if match else ("file", text)
        self.is_local = scheme == "file"
        if self.is_local:
            # Absolute, since the process that it is sent to may have another working folder.
            self._scheme, self._path = "", os.path.abspath(os.path.expanduser(path))
            return
        self._scheme, self._path = scheme, path.rstrip("/")
        bucket = self._path.partition("/")[0]
        if scheme not in ("s3", "gs"):
            raise UserError(f"{scheme}:// URLs are not supported. Give a local path, s3://... or gs://...")
        if not bucket or "@" in bucket:
            raise UserError(
                f"An object store's URL is {scheme}://BUCKET/PATH. Give the credentials and the endpoint in "
                "the environment: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
            )

    def __str__(self) -> str:
        return self._path if self.is_local else f"{self._scheme}://{self._path}"

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self}/{name}")

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    def exists(self) -> bool:
        return os.path.exists(self._path) if self.is_local else self._info().type.name != "NotFound"

    def is_folder(self) -> bool:
        return os.path.isdir(self._path) if self.is_local else self._info().type.name == "Directory"

    def size(self) -> int:
        """The bytes in a file, or in all files under a folder."""
        if not self.is_local:
            return sum(info.size for info in self._objects())
        path = Path(self._path)
        return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())

    def stamp(self) -> Stamp:
        if not self.is_local:
            info = self._info()
            return Stamp(info.size, info.mtime_ns)
        status = os.stat(self._path)
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def children(self) -> list[Location]:
        """What a folder holds, sorted by name; nothing if it is no folder."""
        if not self.is_folder():
            return []
        names = os.listdir(self._path) if self.is_local else [info.base_name for info in self._list(False)]
        return [self / name for name in sorted(names)]

    def contents(self) -> list[Location]:
        """Its children, but for what a writer leaves while it works and for a store's empty folders."""
        found = [child for child in self.children() if not files.is_working_file(child.name)]
        return [child for child in found if self.is_local or child._objects()]

    def all_files(self) -> dict[str, Location]:
        """By their names from this folder down."""
        found: dict[str, Location] = {}
        for child in self.children():
            if child.is_folder():
                found |= {f"{child.name}/{name}": file for name, file in child.all_files().items()}
            else:
                found[child.name] = child
        return found

    def require_output(self, *markers: str) -> None:
        """Refuse an output folder unless it is missing, empty, or holds a marker: a file that we write."""
        paths = [Path(self._path), *Path(self._path).parents]
        nearest = Location(next(filter(Path.exists, paths))) if self.is_local else self
        if nearest.exists() and not nearest.is_folder():
            raise UserError(f"{nearest} is a file, not a folder. Choose another --out.")
        if self.is_local and not os.access(nearest._path, os.W_OK | os.X_OK):
            raise UserError(f"{nearest} cannot be written to. Choose another --out.")
        if not any((self / marker).exists() for marker in markers) and (held := self.contents()):
            names = ", ".join(child.name for child in held[:3])
            raise UserError(f"{self} already holds something else ({names}). Choose a new or empty --out.")

    def open(self) -> BinaryIO:
        """A binary stream that can seek."""
        if self.is_local:
            return open(self._path, "rb")
        return cast(BinaryIO, self._store.open_input_file(self._path))

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def checksum(self, kind: Callable[[], Any] = hashlib.sha256) -> str:
        found = kind()
        with self.open() as stream:
            while chunk := stream.read(_CACHED if self.is_local else _CHUNK):
                found.update(chunk)
        return str(found.hexdigest())

    def write_bytes(self, data: bytes) -> None:
        with self.writing_file() as path:
            path.write_bytes(data)

    def delete(self) -> None:
        """Remove a file or a whole folder, if it is there."""
        if self.is_local:
            if self.is_folder() and not os.path.islink(self._path):
                shutil.rmtree(self._path)
            else:
                Path(self._path).unlink(missing_ok=True)
        elif self.is_folder():
            with suppress(FileNotFoundError):  # some stores go on showing a folder that is gone
                self._store.delete_dir(self._path)
        elif self.exists():
            self._store.delete_file(self._path)

    def move(self, target: Location) -> None:
        """Rename a file or folder within one disk or bucket. A move that was cut off can be repeated."""
        if self.is_local:
            os.makedirs(os.path.dirname(target._path), exist_ok=True)
            os.rename(self._path, target._path)
            return
        for info in sorted(self._objects(), key=lambda info: _json_last(info.path)):
            copy = Location(f"{target}{info.path.removeprefix(self._path)}")
            if info.size <= _LARGEST_COPY:
                self._store.copy_file(info.path, copy._path)
            else:
                copy._upload(Location(f"{self._scheme}://{info.path}"))
        self.delete()

    def fetch(self) -> Path:
        """A local path with this content: itself, or a copy that is cached until the objects change."""
        if self.is_local:
            return Path(self._path)
        objects = [
            info  # a writer's lease changes every few seconds, and is no part of the content
            for info in self._objects()
            if not any(map(files.is_working_file, info.path.removeprefix(self._path).split("/")))
        ]
        if not objects:
            raise UserError(f"{self} does not exist. Check the URL.")
        store = digest(self._scheme, self._path.partition("/")[0], _endpoint())
        version = digest([(info.path, info.size, info.mtime_ns) for info in objects])
        return cached(store, str(self), version, functools.partial(self._download, objects), _exists)

    @contextmanager
    def writing_file(self) -> Iterator[Path]:
        """Give a local path to write. The file appears here, whole, if the block succeeds."""
        if self.is_local:
            with files.atomic_file(Path(self._path)) as path:
                yield path
            return
        with Scratch() as scratch:
            yield Path(scratch, self.name)
            self._upload(Location(Path(scratch, self.name)))

    @contextmanager
    def writing_folder(self) -> Iterator[Path]:
        """Give an empty local folder to fill. It replaces this folder if the block succeeds."""
        if self.is_local:
            with files.atomic_folder(Path(self._path)) as path:
                yield path
            return
        with Scratch() as scratch:
            folder = Path(scratch, self.name)
            folder.mkdir()
            yield folder
            # An earlier folder stays until the new one lies whole beside it.
            beside = Location(f"{str(self).removesuffix(self.name)}.{self.name}{files.PARTIAL}")
            beside.delete()
            target = beside if self.size() else self
            for path in sorted(filter(Path.is_file, folder.rglob("*")), key=_json_last):
                (target / path.relative_to(folder).as_posix())._upload(Location(path))
        if target == beside:
            self.delete()
            beside.move(self)

    @property
    def _store(self) -> Any:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return _filesystem(self._scheme, self._path.partition("/")[0], _endpoint(), region)

    def _info(self) -> Any:
        try:
            return self._store.get_file_info(self._path)
        except OSError as error:
            raise StoreError(
                f"Cannot reach {self} ({error}). Check the bucket's name, the credentials and, "
                "for a server other than AWS, AWS_ENDPOINT_URL."
            ) from error

    def _list(self, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(self._path, allow_not_found=True, recursive=recursive)
        return sorted(self._store.get_file_info(selector), key=lambda info: info.path)

    def _objects(self) -> list[Any]:
        info = self._info()
        return [info] if info.is_file else [info for info in self._list(True) if info.is_file]

    def _download(self, objects: list[Any], target: Path) -> None:
        for info in objects:
            parts = info.path[len(self._path) :].split("/")
            if ".." in parts:
                raise UserError(
                    f"{self} holds an object named {info.path!r}, which is no file's name. Remove it."
                )
            path = target.joinpath(*parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._store.open_input_file(info.path) as source, path.open("wb") as sink:
                shutil.copyfileobj(source, sink, _CHUNK)

    def _upload(self, file: Location) -> None:
        with file.open() as source:
            sink = self._store.open_output_stream(self._path, compression=None)
            try:
                with sink:
                    shutil.copyfileobj(source, sink, _CHUNK)
            except BaseException:
                # Arrow cannot abandon an upload: closing the stream publishes the part that was sent.
                if self.exists() and self.size() != file.size():
                    self.delete()
                raise


def _json_last(path: str | Path) -> tuple[bool, bool, Path]:
    """A store cannot rename a folder. Readers know a folder by its JSON files, so those arrive last."""
    return (file := Path(path)).suffix == ".json", file.name == "config.json", file


@functools.cache
def _filesystem(scheme: str, bucket: str, endpoint: str | None, region: str | None) -> Any:
    from pyarrow import fs

    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=60))
    if region is None:
        region = "us-east-1" if endpoint else fs.resolve_s3_region(bucket)
    # Arrow's default limits, 1 s to connect and 3 s of silence, are too short for a busy store.
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, connect_timeout=10, request_timeout=120)


def _endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _exists(source: str) -> bool:
    return Location(source).exists()
