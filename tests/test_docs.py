"""The README and the manual say what the product does."""

import re
from pathlib import Path

import pytest

from vime.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_spec_gets_the_message_that_it_shows(tmp_path, monkeypatch, capsys):
    readme = PAGES[0].read_text()
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(re.search(r"```yaml\n(.*?)```", readme, re.DOTALL)[1])
    assert main(["lint", "job.yaml"]) == 1
    assert re.search(r"\$ vime lint job.yaml\n(.*?)```", readme, re.DOTALL)[1] in capsys.readouterr().out
    assert main(["compile", "job.yaml", "--set", "train.parallel.pipeline=1"]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert set(re.findall(r"(?:`|^\$ )vime ([a-z]+)", text, re.MULTILINE)) <= set(COMMANDS)
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()
