"""MkDocs hooks, by which pages that are written for GitHub also make a site."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
LANGUAGES = {".py": "python", ".cu": "cuda", ".Rd": "latex", ".sh": "sh"}


def _text(file: File) -> str:
    """The home page has the README, up to its table of pages, in place of its first paragraph."""
    if file.src_uri != "index.md":
        return file.content_string
    readme = (ROOT / "README.md").read_text("utf-8").partition("\n## Manual\n")[0]
    readme = LINK.sub(lambda link: posixpath.relpath(link[0], "docs"), readme).replace('src="docs/', 'src="')
    return readme + "\n" + file.content_string.partition("\n\n")[2]


def _outside_docs(link: str, file: File) -> str | None:
    """The path in the repository. A link to nothing is left for MkDocs to report."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(file.src_uri), link))
    return path if not path.startswith(("docs/", "../")) and (ROOT / path).is_file() else None


def _page_of(path: str) -> str:
    return "index.md" if path == "README.md" else f"source/{path}.md"


def on_files(files, config):
    """A source file that a page links to becomes a page."""
    linked = {_outside_docs(link, file) for file in files.documentation_pages() for link in LINK.findall(_text(file))}
    for path in sorted(linked - {None, "README.md"}):
        language, source = LANGUAGES.get(Path(path).suffix, "text"), (ROOT / path).read_text("utf-8")
        content = f"# {path}\n\n````{language}\n{source}````\n"
        files.append(File.generated(config, _page_of(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def _with_plain_pipes(row: re.Match[str]) -> str:
    """Within code in a table, GitHub needs a pipe escaped, and Python-Markdown would show the backslash."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])


def on_page_markdown(markdown, page, config, files):
    def within_site(link: re.Match[str]) -> str:
        path = _outside_docs(link[0], page.file)
        return posixpath.relpath(_page_of(path), posixpath.dirname(page.file.src_uri) or ".") if path else link[0]

    if page.file.generated_by:
        return markdown
    return re.sub(r"(?m)^\|.*", _with_plain_pipes, LINK.sub(within_site, _text(page.file)))
