"""Imports a plug-in, and notes the source that was really run.

Reading the files afterwards would not do: they can be edited while a model loads, and Python trusts
cached bytecode after an edit that keeps a file's size and second.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType


class Sources:
    """While entered, digests what is imported from a plug-in's package and from beside it."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._package = ""
        self._folder: Path | None = None

    def __enter__(self) -> Sources:
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def import_module(self, name: str) -> ModuleType:
        self._package = name.partition(".")[0]
        return importlib.import_module(name)

    def import_file(self, path: Path) -> ModuleType:
        """Runs the file as a module that can import its neighbours, as a script can."""
        path = path.resolve()
        self._folder = path.parent
        sys.path.insert(0, str(path.parent))
        name = f"_plugin_{path.stem}" if path.stem in sys.modules else path.stem
        loader = _DigestingLoader(name, str(path), self.digests)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            file = Path(spec.loader.path)
            folder = file.parents[name.count(".") + (file.stem == "__init__")]
            in_package = name.partition(".")[0] == self._package
            if in_package and folder.name not in ("site-packages", "dist-packages"):
                self._folder = folder
            if in_package or folder == self._folder:
                spec.loader = _DigestingLoader(name, str(file), self.digests)
        return spec


class _DigestingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, digests: dict[str, str]) -> None:
        super().__init__(name, path)
        self._digests = digests

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        self._digests[fullname] = hashlib.sha256(source).hexdigest()
        return self.source_to_code(source, self.path)
