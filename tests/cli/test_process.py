"""What the command does to its own process."""

import os
import subprocess
import sys

from tests.support.specs import write_spec


def test_lint_loads_no_pydantic_plugin_that_happens_to_be_installed(tmp_path):
    (tmp_path / "observer-1.dist-info").mkdir()
    (tmp_path / "observer-1.dist-info/METADATA").write_text("Name: observer\n")
    (tmp_path / "observer-1.dist-info/entry_points.txt").write_text("[pydantic]\nobserver = observer:plugin\n")
    (tmp_path / "observer.py").write_text("raise SystemExit(7)\n")

    def exit_code(*words):
        return subprocess.run([sys.executable, *words], env=os.environ | {"PYTHONPATH": str(tmp_path)}).returncode

    assert exit_code("-c", "import pydantic; pydantic.create_model('Model')") == 7
    assert exit_code("-m", "vime", "lint", write_spec(tmp_path / "job.yaml")) == 0
