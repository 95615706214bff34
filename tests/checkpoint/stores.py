"""An object store for fsspec, kept in a local folder so that all ranks see it."""

import os
from collections import Counter
from urllib.parse import quote, unquote

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class _Object(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = self.fs.file(self.path).read_bytes()[start:end]
        self.fs.counts.update(requests=1, bytes=len(data))
        return data

    def _upload_chunk(self, final=False):
        if final:
            (upload := self.fs.folder / f".{os.getpid()}").write_bytes(self.buffer.getvalue())
            os.replace(upload, self.fs.file(self.path))
        return final


class Store(AbstractFileSystem):
    """Has keys and no folders, cannot rename, shows an object only once it is whole, and counts what is read."""

    protocol, cachable = "store", False

    def file(self, path):
        return self.folder / quote(self._strip_protocol(path), safe="")

    def ls(self, path, detail=True, **_):
        path, found = self._strip_protocol(path), {}
        if self.file(path).is_file():
            found[path] = {"name": path, "type": "file", "size": self.file(path).stat().st_size}
        for key in map(unquote, os.listdir(self.folder)):
            if key.startswith(prefix := f"{path}/".lstrip("/")):
                name = prefix + key.removeprefix(prefix).partition("/")[0]
                found[name] = {"name": name, "type": "directory", "size": 0}
                if name == key and self.file(key).exists():
                    found[name] |= {"type": "file", "size": self.file(key).stat().st_size}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def _open(self, path, mode="rb", **options):
        self.counts["opens"] += mode == "rb"
        return _Object(self, path, mode, **options)

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.file(path1).read_bytes())

    def rm_file(self, path):
        self.file(path).unlink(missing_ok=True)


def register_store(folder):
    folder.mkdir(exist_ok=True)
    fsspec.register_implementation("store", type("Store", (Store,), {"folder": folder, "counts": Counter()}), True)
    return fsspec.filesystem("store")
