"""No two modules import each other, directly or through others. A folder counts as one module beside its siblings."""

import re
from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = re.compile(r"\buse\s+([^;]+);")

Module = tuple[str, ...]


def expand(tree: str) -> Iterator[str]:
    """The paths of a `use`."""
    while inner := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(inner[1] + item.strip() for item in inner[2].split(",") if item.strip())
        tree = tree[: inner.start()] + paths + tree[inner.end() :]
    return (path.split()[0].removesuffix("::self") for path in tree.split(","))


def sources(crate: Path) -> dict[Module, str]:
    files = (path for path in crate.rglob("*.rs") if path.stem not in ("main", "tests"))
    return {
        tuple(part for part in path.relative_to(crate).with_suffix("").parts if part not in ("mod", "lib")): re.sub(
            r"//.*", "", path.read_text().partition("#[cfg(test)]\nmod tests {")[0]
        )
        for path in files
    }


def absolute(module: Module, path: str, modules: dict[Module, str]) -> Module | None:
    parts = tuple(path.split("::"))
    if parts[0] == "crate":
        return parts[1:]
    if ups := parts.count("super"):
        return module[:-ups] + parts[ups:]
    return module + parts if module + parts[:1] in modules else None


def siblings_imported(crate: Path) -> dict[Module, set[Module]]:
    modules = sources(crate)
    imports: dict[Module, list[Module]] = {}
    for module, text in modules.items():
        paths = [path for tree in USE.findall(text) for path in expand(tree)]
        paths += re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", text))
        imports[module] = [found for path in paths if (found := absolute(module, path, modules))]

    def home(path: Module) -> Module:
        """Follows re-exports."""
        module = max((path[:length] for length in range(len(path) + 1) if path[:length] in modules), key=len)
        name = path[len(module) :][:1]
        return next((home(origin) for origin in imports[module] if origin[-1:] == name and origin != path), module)

    graph = defaultdict(set)
    for module, paths in imports.items():
        for other in map(home, paths):
            fork = next((place for place, (a, b) in enumerate(zip(module, other, strict=False)) if a != b), None)
            if fork is not None:
                graph[module[: fork + 1]].add(other[: fork + 1])
    return graph


@pytest.mark.parametrize("crate", ["protocol/src", "storage/src", "actors/src", "src"])
def test_imports_form_no_cycle(crate: str) -> None:
    assert len(list(TopologicalSorter(siblings_imported(ROOT / crate)).static_order())) > 10


def test_a_cycle_through_a_re_export_is_seen(tmp_path: Path) -> None:
    for name, text in [("lib", "pub use {a::A, b::B};"), ("a", "use crate::{B};"), ("b", "fn f(_: super::a::A) {}")]:
        (tmp_path / f"{name}.rs").write_text(text)
    assert siblings_imported(tmp_path) == {("a",): {("b",)}, ("b",): {("a",)}}
