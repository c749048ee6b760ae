"""Imports a plug-in, and digests the source that its answers can depend on.

That is every loaded module that is not an installed library's, and whatever the plug-in's own
project may yet import. The project is its package, and the folders of `sys.path` above its file.
"""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# An upgrade of casi, or an edit to the script that names a plug-in, changes no answer.
_NEUTRAL = frozenset({"casi", "casi_server", "__main__", "__mp_main__", "sitecustomize"})
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")  # where statements hold statements


class Sources:
    """While entered, it notes the project's source as that is run.

    Reading the files afterwards would not do: they can be edited while a model loads, and Python
    trusts cached bytecode after an edit that keeps a file's size and second.
    """

    def __init__(self) -> None:
        self._read: dict[Path, bytes] = {}
        self._package = ""
        self._home: Path | None = None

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
        self._home = path = path.resolve()
        sys.path.insert(0, str(path.parent))
        name = f"_plugin_{path.stem}" if path.stem in sys.modules else path.stem
        loader = _RecordingLoader(name, str(path), self._read)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if not isinstance(finder, Sources))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            file = Path(spec.loader.path).resolve()
            in_package = name.partition(".")[0] == self._package
            if in_package:
                self._home = self._home or file
            beside = self._home and self._home.is_relative_to(_import_root(name, file))
            if in_package or (beside and not _is_library(file)):
                spec.loader = _RecordingLoader(name, spec.loader.path, self._read)
        return spec

    def digests(self, factory: object, instance: object) -> list[str]:
        files = set(self._read)
        for name, module in sys.modules.copy().items():
            file = _file_of(module)
            if file and name.partition(".")[0] not in _NEUTRAL and not _is_library(file):
                files.add(file)
        definitions = [getattr(factory, "func", factory), type(instance)]
        own = {getattr(each, "__module__", None) or "" for each in definitions}
        for name in own | {base.__module__ for base in type(instance).__mro__}:
            package = name.partition(".")[0]
            if not (file := _file_of(sys.modules.get(name))) or package in sys.stdlib_module_names:
                continue
            if package == "casi":
                files.add(file)
            elif not _is_library(file):
                files |= self._reachable(name, file)
            elif name in own:  # an installed package can be too large to follow its imports
                files |= {file, *(_import_root(name, file) / package).rglob("*.py")}
        return sorted(hashlib.sha256(self._source(file)).hexdigest() for file in files)

    def _source(self, file: Path) -> bytes:
        return self._read[file] if file in self._read else file.read_bytes()

    def _reachable(self, name: str, home: Path) -> set[Path]:
        """The project's files that `import` statements lead to, those inside functions too."""
        folders = [*(Path(each).resolve() for each in sys.path), _import_root(name, home)]
        roots = list(filter(home.is_relative_to, dict.fromkeys(folders)))
        found, unread = {home}, [home]
        while unread:
            for file in _imported_files(unread[-1], self._source(unread.pop()), roots):
                if file not in found:
                    found.add(file)
                    unread.append(file)
        return found


class _RecordingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, read: dict[Path, bytes]) -> None:
        super().__init__(name, path)
        self._read = read

    def get_code(self, fullname: str) -> CodeType:
        source = self._read[Path(self.path).resolve()] = self.get_data(self.path)
        return self.source_to_code(source, self.path)


def _imported_files(file: Path, source: bytes, roots: list[Path]) -> Iterator[Path]:
    try:
        statements: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):  # it will say so if it is ever imported
        return
    for node in statements:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                parts = f"{module}.{alias.name}".strip(".").split(".")
                if level:
                    yield from _module_files(file.parents[level - 1 : level], parts)
                elif parts[0] not in _NEUTRAL:
                    yield from _module_files(roots, parts)
        else:
            statements += [each for block in _BLOCKS for each in getattr(node, block, ())]


def _module_files(roots: Iterable[Path], parts: list[str]) -> list[Path]:
    """The files that importing a dotted name runs."""
    for root in roots:
        stems = [root.joinpath(*parts[: end + 1]) for end in range(len(parts))]
        files = [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py")]
        if found := [file.resolve() for file in files if file.is_file()]:
            return found
    return []


def _file_of(module: object) -> Path | None:
    name = inspect.getattr_static(module, "__file__", None)  # which wakes no lazy module
    return Path(name).resolve() if isinstance(name, str) and Path(name).is_file() else None


def _import_root(name: str, file: Path) -> Path:
    """The folder of `sys.path` through which a module of this name is this file."""
    depth = name.count(".") + (file.stem == "__init__")
    return file.parents[min(depth, len(file.parents) - 1)]


def _is_library(file: Path) -> bool:
    return file.is_relative_to(_STANDARD_LIBRARY) or not _LIBRARY_FOLDERS.isdisjoint(file.parts)
