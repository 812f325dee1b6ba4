"""The user's files that a simulator depends on: those that it imports or names, and so on down."""

import ast
import glob
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

_CODE = re.compile(
    r"\.(py|pyc|pyz|ipynb|sh|bash|zsh|csh|r|m|jl|awk|p[lm]|rb|lua|tcl|js|go|java|jar|so|dylib|exe)",
    re.IGNORECASE,
)
# Files that programs write, and people read. They are followed only where the study names them.
_PRODUCT = re.compile(r"\.(log|out|err|lst|md|html|png|pdf|svg)", re.IGNORECASE)
# Given a bare name, these use a file in the run's own folder, whatever lies beside the study.
_OPENS = re.compile(r"open|.*\.(savetxt|savez?|to_csv|loadtxt|read_csv)")
# These languages find a function or a module in the file of its name, with this suffix.
_MODULE_SUFFIXES = {".m": ".m", ".pl": ".pm", ".pm": ".pm", ".lua": ".lua", ".rb": ".rb"}
# A larger file is data, and is not searched for the names of others. The search ends at this many.
_MOST_BYTES, _MOST_FILES = 2**20, 2000


def is_code(path: Path) -> bool:
    """Whether the file is a program or a part of one, which no run would write."""
    if _CODE.fullmatch(path.suffix):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe"))


def is_product(path: Path) -> bool:
    """Whether it is the kind of file that programs write, and people read."""
    return bool(_PRODUCT.fullmatch(path.suffix))


def companions(path: Path) -> list[Path]:
    """The files that differ in their suffix alone, such as a data file's index."""
    others = path.parent.glob(f"{glob.escape(path.stem)}.*")
    return [each for each in others if each.is_file() and not is_product(each)]


def module_files(module: str) -> list[str]:
    """The files that importing a module may read, from the folder that it is found in."""
    parts = module.split(".")
    stems = ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return [f"{stem}{ending}" for stem in stems for ending in (".py", "/__init__.py")]


def words_in(text: str, shell: bool = False) -> set[str]:
    """What may be paths or modules, in a text of any language. Lines of comment are skipped."""
    text = re.sub(r"(?m)^[ \t]*+#.*", "", text)
    words = set(re.findall(r"[\w./+-]+", text))
    # A bare name that is written to lies in the run's own folder. To a shell every bare name
    # does, unless it changes folder or builds paths.
    words -= set(re.findall(r">\s*+([\w.+-]++)(?!/)", text))
    if shell and not re.search(r"\b(cd|pushd)\b|PATH|/[\"']?\$", text):
        words = {word for word in words if "/" in word.removeprefix("./")}
    modules = [f"{package}.__main__" for package in re.findall(r"-m\s+([\w.]+)", text)]
    for names in re.findall(r"\b(?:import|from) +([\w.]+(?:, *[\w.]+)*)", text):
        modules += names.replace(",", " ").split()
    return words | {file for module in modules for file in module_files(module)}


def _python_words(source: bytes) -> Iterator[str]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    if b"chdir" not in source:
        calls = (node for node in nodes if isinstance(node, ast.Call) and node.args)
        opened = (each.args[0] for each in calls if _OPENS.fullmatch(ast.unparse(each.func)))
        skipped |= {each for each in opened if "/" not in str(getattr(each, "value", "/"))}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (file for each in node.names for file in module_files(each.name))
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                module = ".".join(filter(None, [node.module, each.name]))
                yield from ("../" * (node.level - 1) + file for file in module_files(module))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node not in skipped:
                yield from (node.value, *words_in(node.value))
            if re.fullmatch(r"\w[\w.]*", node.value):
                yield from module_files(node.value)


def _words(path: Path) -> set[str]:
    if is_product(path) or not os.access(path, os.R_OK):
        return set()
    if path.stat().st_size > _MOST_BYTES or b"\0" in (source := path.read_bytes()):
        return set()
    if path.suffix == ".py" or re.match(rb"#!.*python", source):
        try:
            return set(_python_words(source))
        except SyntaxError, RecursionError:
            return set()
    shell = path.suffix in (".sh", ".bash") or bool(re.match(rb"#!.*sh\b", source))
    words = words_in(source.decode("utf-8", "replace"), shell)
    return words | {word + _MODULE_SUFFIXES.get(path.suffix, "") for word in words}


def _import_folders() -> list[Path]:
    """Where Python finds the user's own modules, as opposed to installed ones."""
    # All paths are resolved, since Python itself is often installed behind a symbolic link.
    roots = sys.prefix, sys.base_prefix, Path(__file__).parents[2]
    installed = [Path(root).resolve() for root in roots]
    folders = [Path(each).resolve() for each in sys.path[1:] if "-packages" not in each]
    return [
        each for each in folders if each.is_dir() and not any(map(each.is_relative_to, installed))
    ]


def reached(files: Iterable[Path], words: set[str], home: Path, results: Path) -> set[Path]:
    """The files that `words` name from `home`, and that these or the `files` name in turn."""

    @cache
    def listing(folder: Path) -> set[str]:
        return {"..", *os.listdir(folder)} if os.access(folder, os.R_OK) else set()  # noqa: PTH208

    def named(words: set[str], folders: Iterable[Path]) -> Iterator[Path]:
        # A path may begin with a variable, as in `$HERE/lib.sh`, so each of its endings is tried.
        split = (word.split("/") for word in words if len(word) < 256)
        endings = [parts[start:] for parts in split for start in range(len(parts))]
        for folder in folders:
            for parts in endings:
                if parts[0] in listing(folder):
                    path = Path(os.path.normpath(folder.joinpath(*parts)))
                    if not path.is_relative_to(results):
                        yield path

    found, imports = set(files), set(_import_folders())
    waiting = [(words, home), *((_words(path), path.parent) for path in sorted(found))]
    while waiting and len(found) < _MOST_FILES:
        words, folder = waiting.pop()
        # A folder that is named may be put on a search path, or joined to a file's name.
        folders = {folder, home, *filter(os.path.isdir, named(words, {folder, home}))}
        imports |= folders
        modules = {word for word in words if word.endswith(".py")}
        for path in sorted({*named(words, folders), *named(modules, imports)} - found):
            if os.path.isfile(path) and not is_product(path):  # noqa: PTH113
                found.add(path)
                waiting.append((_words(path), path.parent))
    return {path for path in found if os.access(path, os.R_OK)}
