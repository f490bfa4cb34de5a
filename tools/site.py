"""MkDocs hooks. The site has the repository's layout, so that one relative link works in both."""

from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
REFERENCE = "docs/reference.md"
_LANGUAGES = {".py": "python", ".sbatch": "sh", ".yaml": "yaml"}


class _Listing(File):
    """A file that is not Markdown, shown as a page under its own name."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = list(ROOT.glob("*.md"))
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        paths.append(Path(file.abs_src_path))
    for path in paths:
        name = path.relative_to(ROOT).as_posix()
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    examples = [path for path in ROOT.glob("examples/**/*") if path.suffix in _LANGUAGES]
    for path in [ROOT / "LICENSE", *examples]:
        files.append(_listing(path, config))
    _add_reference(files, config)
    return files


def _listing(path: Path, config: MkDocsConfig) -> File:
    name, code = path.relative_to(ROOT).as_posix(), path.read_text(encoding="utf-8")
    page = f"# `{name}`\n\n````{_LANGUAGES.get(path.suffix, 'text')}\n{code}````\n"
    file = _Listing.generated(config, name, content=page, inclusion=InclusionLevel.NOT_IN_NAV)
    file.dest_uri = f"{name}/index.html"
    return file


def _add_reference(files: Files, config: MkDocsConfig) -> None:
    """A page for each public module, with each name in its `__all__`. Nothing is imported."""
    package = griffe.load("steadyrun", search_paths=[ROOT / "src"], allow_inspection=False)
    modules = [package[name] for name in package.exports if package[name].is_module]
    [menu] = [section["API reference"] for section in config.nav if "API reference" in section]
    index = ["", "| Module | What it is for |", "|---|---|"]
    for module in [package, *modules]:
        prefix = module.path.replace("steadyrun", "sr", 1)
        page = f"docs/reference/{prefix}.md"
        files.append(File.generated(config, page, content=_module_page(module, prefix)))
        menu.append({prefix: page})
        index.append(f"| [`{prefix}`](reference/{prefix}.md) | {module.docstring.lines[0]} |")
    files.get_file_from_path(REFERENCE).content_string += "\n".join(index)


def _module_page(module: griffe.Module, prefix: str) -> str:
    parts = [f"# `{prefix}`", module.docstring.value]
    for name in module.exports:
        if not module[name].is_module:
            options = f"{{heading: {prefix}.{name}, toc_label: {name}}}"
            parts.append(f"::: {module.path}.{name}\n    options: {options}")
    return "\n\n".join(parts)
