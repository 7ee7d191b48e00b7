"""The Python code in the manual runs as it stands. The blocks of a page share their names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if BLOCK.search(page.read_text())
]
OPTIONAL = {"cupy", "jax", "opt_einsum", "tensorflow", "torch"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # TensorFlow and torch.compile read a function's source.
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    try:
        exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"the rest of the page needs {error.name}")
