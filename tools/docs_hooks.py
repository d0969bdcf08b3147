"""Lets the manual's site link to files outside docs/, as its pages do on GitHub.

Each such file becomes a page of the site. MkDocs then checks those links with all
the others, so a link to a file that does not exist fails the build.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

# The pages of the manual that GitHub wants at the top of the repository.
TOP_PAGES = ["CHANGELOG.md", "CONTRIBUTING.md"]
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def site_uri(path: str) -> str:
    """The place in the site of a file, given its path in the repository."""
    if path.startswith("docs/") or path in TOP_PAGES:
        return path.removeprefix("docs/")
    return f"source/{path}.md"


def relink(path: str, text: str, linked: set[str]) -> str:
    """Points a page's links into the site, and adds their files to `linked`."""

    def replace(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        linked.add(target)
        return posixpath.relpath(site_uri(target), posixpath.dirname(site_uri(path)))

    return RELATIVE_LINK.sub(replace, text)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    linked: set[str] = set()
    for page in files.documentation_pages():
        path = f"docs/{page.src_uri}"
        page.content_string = relink(path, page.content_string, linked)
    for path in TOP_PAGES:
        text = relink(path, (root / path).read_text("utf-8"), linked)
        files.append(File.generated(config, path, content=text))
    for path in sorted(linked):
        if site_uri(path).startswith("source/") and (root / path).is_file():
            source = (root / path).read_text("utf-8")
            files.append(
                File.generated(
                    config,
                    site_uri(path),
                    content=f"# {path}\n\n``````text\n{source}``````\n",
                    inclusion=InclusionLevel.NOT_IN_NAV,
                )
            )
    return files
