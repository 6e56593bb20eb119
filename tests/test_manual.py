"""The manual builds, reads as it does on GitHub, and its code runs. docs/testing.md gives the rules for a page."""

import doctest
import html
import importlib
import inspect
import os
import posixpath
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from ranks import torchrun
from support import run_python

import kernfold as kf

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
GITHUB = MarkdownIt("commonmark").enable("table")
END_OF_BLOCK = "~ end of block ~"


class Block(NamedTuple):
    code: str
    line: int
    needs: str
    prints: str | None


def read(page):
    return (ROOT / page).read_text("utf-8")


def python_blocks(text):
    tokens, blocks = [None, *GITHUB.parse(text), None], []
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token.type in ("fence", "code_block"):
            # Under another name, Python would go untested.
            assert token.info in ("python", "text", "diff", "r", "sh"), f"Unknown language at line {token.map[0] + 1}"
        if token.info == "python":
            marker = before and re.fullmatch(r"<!-- needs: (.*) -->\s*", before.content)
            assert not marker or marker[1] in ("gpu", "cupy", "torchrun")
            prints = after.content if after and after.info == "text" else None
            blocks.append(Block(token.content, token.map[0] + 1, marker[1] if marker else "", prints))
    return blocks


def patch(diff, root):
    """Each hunk must fit in just one place. One without context makes a new file."""
    header, _, hunks = diff.partition("\n")
    path = root / header.removeprefix("--- ")
    text = path.read_text("utf-8") if path.exists() else ""
    for hunk in hunks.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert f"\n{text}".count(f"\n{old}") == 1, f"{header} does not have this just once:\n{old}"
        text = f"\n{text}".replace(f"\n{old}", f"\n{new}")[1:]
    path.write_text(text, "utf-8")


def source_for(text, folder):
    """The environment in which Python imports kernfold with the page's changes."""
    if not (diffs := [token.content for token in GITHUB.parse(text) if token.info == "diff"]):
        return {}
    shutil.copytree(ROOT / "src", folder / "src")
    for diff in diffs:
        patch(diff, folder)
    return {"PYTHONPATH": os.pathsep.join([str(folder / "src"), str(ROOT / "tests")])}


def run_page(text, folder, needs=""):
    """The blocks that need nothing, and those that need `needs`. Line numbers stay those of the page."""
    blocks, script = [block for block in python_blocks(text) if block.needs in ("", needs)], ""
    for block in blocks:
        script += "\n" * (block.line - script.count("\n")) + f"{block.code}print({END_OF_BLOCK!r})"
    if needs == "torchrun":
        printed = torchrun(script, folder)
    else:
        # TorchScript needs a file to read. What a page saves goes in the folder.
        (folder / "page.py").write_text(script, "utf-8")
        code = f"import os, runpy; os.chdir({str(folder)!r}); runpy.run_path('page.py', run_name='__main__')"
        printed = run_python(code, **source_for(text, folder)).stdout
    *outputs, _ = printed.split(END_OF_BLOCK)
    assert len(outputs) >= len(blocks), "The script ended early."
    for block, output in zip(blocks, outputs, strict=False):
        if block.prints is not None:
            is_true = doctest.OutputChecker().check_output(block.prints.strip(), output.strip(), doctest.ELLIPSIS)
            assert is_true, f"The block at line {block.line} prints:\n{output.strip()}"


@pytest.mark.parametrize(
    ("page", "needs"),
    [(page, needs) for page in PAGES for needs in sorted({block.needs for block in python_blocks(read(page))})],
)
def test_the_code_runs(page, needs, tmp_path, request):
    if needs in ("gpu", "cupy"):
        request.getfixturevalue("gpu")
    if needs == "cupy":
        pytest.importorskip("cupy")
    run_page(read(page), tmp_path, needs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Text.\n\n- A list:\n\n  ```python\n  1 / 0\n  ```\n", "line 6(?s:.*)ZeroDivisionError"),
        ("```python\nprint(1)\n```\n\n```python\nprint(2)\n```\n\n```text\n1\n```\n", "line 5 prints:\n *2"),
        ("```python\nraise SystemExit\n```\n", "ended early"),
        ("```py\n1\n```\n", "Unknown language"),
    ],
    ids=["an error", "another output", "an exit", "another name for Python"],
)
def test_a_wrong_page_fails(text, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        run_page(text, tmp_path)


def test_the_added_op_and_reduction_serve_where_the_page_does_not_go(tmp_path):
    """In split columns, in pieces, in forward mode, and as code for a GPU."""
    pytest.importorskip("cuda.bindings")
    code = """
        import numpy as np, torch, kernfold as kf
        from kernfold.backends.cuda import nvrtc
        from kernfold.lazy.jobs import Options
        from kernfold.lazy.reduce import first_pass
        from kernfold.runtime.cuda_launch import generate
        from kernfold.runtime.merging import Merging
        from kernfold.schedule.plan import Multiprocessors, choose_plan
        from support import assert_close, random

        x, y = random(2, 3, 1), random(2, 50_000, 2, seed=1)
        def lazy(x, y): return (kf.rows(x) * kf.cols(y)).entr()
        def dense(x): return torch.special.entr(x[:, :, None] * y[:, None]).norm(dim=2)
        assert "merged in order" in kf.explain(lazy(x, y), 2, reduction="safe_norm")
        functions = lambda x: lazy(x, y).safe_norm(2), dense
        for got, want in zip(*(torch.func.jvp(function, (x,), (x,)) for function in functions)):
            assert_close(got, want)

        _, call = first_pass(lazy(x, y)._term, ["safe_norm"], 2, Options())
        merging = Merging(call.problem, torch)
        for first in (0, 25_000):
            merging.add(call.problem, [lazy(x, y[:, first : first + 25_000]).safe_norm(2)], first)
        assert_close(merging.results()[0], dense(x))

        schedule = choose_plan(call.problem, call.extent, Multiprocessors(132)).schedule
        assert schedule.split and nvrtc.compile_cubin(generate(call.problem, schedule)[1], 80)
    """
    run_python(code, **source_for(read("docs/architecture.md"), tmp_path))


def test_the_files_that_it_names_exist():
    pattern = r"`((?:[\w.]+/)+(?:\w+\.(?:py|sh|json|txt|yml))?)`"
    named = {path for page in PAGES for path in re.findall(pattern, read(page))}
    assert {"schedule/nest.py", "tests/portable/"} <= named
    sources = (path for path in named if not path.startswith(("build/", ".platforms/")))
    assert [path for path in sources if not any((at / path).exists() for at in (ROOT, ROOT / "src/kernfold"))] == []


def test_the_headline_ratios_are_those_of_the_chart_and_of_the_performance_page():
    speed = read("README.md").partition("## Speed")[2].partition("\n## ")[0]
    with Image.open(ROOT / "docs" / "pictures" / "speed.png") as chart:
        table = chart.info["Description"]
    assert table in speed, "Run tools/draw_speed.py."
    ratios = re.findall(r" [\d.,]+x ", table)
    assert ratios and [ratio for ratio in ratios if ratio not in read("docs/performance.md")] == []


def build(root, *options):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", *options]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False, timeout=600)


def article(path):
    return re.search(r"(?s)<article.*</article>", path.read_text("utf-8"))[0]


def plain(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).replace("¶", "").split())


def structure(markup):
    """The text of each heading, cell, list item and span of code or emphasis."""
    markup = re.sub(r"(?s)<pre.*?</pre>", "", markup)
    tags = ("h1", "h2", "h3", "th", "td", "li", "code", "strong", "em")
    return {tag: [*map(plain, re.findall(rf"(?s)<{tag}\b[^>]*>(.*?)</{tag}>", markup))] for tag in tags}


def public_names():
    """The anchor and the object of each name in a module's `__all__`, and of each member of its classes."""
    for suffix in ("", ".pairs", ".linalg", ".ops", ".inline", ".distributed", ".torch", ".keops"):
        module = importlib.import_module(f"kernfold{suffix}")
        for name in {*module.__all__, *["AEV"] * (module is kf.ops)} - {"__version__"}:
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield f"{module.__name__}.{name}", value
            for base in value.__mro__ if inspect.isclass(value) else ():
                members = vars(base) if base.__module__.startswith("kernfold") else ()
                for member in members:
                    if member[0] != "_" or member in ("__call__", "__getitem__", "__matmul__"):
                        yield f"{module.__name__}.{name}.{member}", getattr(value, member)


def check_reference(site):
    text = "".join(map(article, (site / "reference").glob("*.html")))
    entries = {part.partition('"')[0]: plain(part) for part in re.split(r'<h\d id="', text)}
    names = dict(public_names())
    assert {"kernfold.exp", "kernfold.LazyArray.tanh", "kernfold.ops.AEV.ani2x"} <= names.keys()
    assert [name for name in names if name not in entries] == []
    for name, value in names.items():
        if inspect.isfunction(value):
            signature = re.search(rf"{name.rpartition('.')[2]}\((.*)\)", entries[name])
            assert signature, name
            assert all(each in signature[1] for each in inspect.signature(value).parameters if each != "self"), name
            assert plain(GITHUB.render(inspect.getdoc(value) or "")) in entries[name], name


def test_the_site(tmp_path):
    """One test, so that workers build it only once."""
    done = build(ROOT, "--site-dir", tmp_path)
    assert not done.returncode, done.stderr
    check_reference(tmp_path)

    for page in PAGES:
        if posixpath.dirname(page) == "docs" and page != "docs/index.md":
            built = article(tmp_path / f"{Path(page).stem}.html")
            assert structure(built) == structure(GITHUB.render(read(page))), f"{page} differs from GitHub's rendering."

    # The home page has only part of the README.
    for name, anchor in re.findall(r"\]\(docs/([^)#]+)\.md#?([^)]*)\)", read("README.md")):
        assert f'id="{anchor}' in article(tmp_path / f"{name}.html"), (name, anchor)
    assert "pip install" in plain(article(tmp_path / "index.html"))

    for path in tmp_path.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//[^>]*', path.read_text("utf-8")), path


def test_a_broken_link_fails_the_build(tmp_path):
    shutil.copytree(ROOT / "tools" / "manual", tmp_path / "tools" / "manual")
    (tmp_path / "docs").mkdir()
    (tmp_path / "mkdocs.yml").write_text(f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: [index.md]\n", "utf-8")
    (tmp_path / "README.md").write_text("# Home\n\n[a](docs/index.md#no-anchor) [b](docs/no-page.md) [c](no_file.py)\n")
    (tmp_path / "docs" / "index.md").touch()
    (tmp_path / "docs" / "stray.md").touch()
    done = build(tmp_path)
    warnings = "".join(re.findall(r"(?m)^WARNING.*(?:\n .*)*", done.stderr))
    assert done.returncode
    assert all(word in warnings for word in ("no-anchor", "no-page", "no_file", "stray.md")), done.stderr
