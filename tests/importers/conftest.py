import re
from typing import NamedTuple

import pytest

from vime.cli.main import main
from vime.spec.loading.loader import load


class Imported(NamedTuple):
    exit_code: int
    spec: str
    report: str
    folder: object

    def job(self):
        """With paths and addresses filled in."""
        addresses = (f"10.0.0.{number}" for number in range(1, 255))
        text = re.sub(r"<FILL IN: [^>]*address>", lambda _: next(addresses), self.spec)
        (self.folder / "filled.yaml").write_text(text.replace("<FILL IN: $HOME>", "/home/me"))
        return load(self.folder / "filled.yaml").job

    @property
    def unsupported(self):
        return " ".join(self.spec.partition("NOT IMPORTED")[2].partition("\n#\n")[0].partition("\nname:")[0].split())

    @property
    def notes(self):
        return " ".join(self.spec.partition("To check:")[2].partition("\nname:")[0].replace("#", "").split())


@pytest.fixture
def vime_import(tmp_path, capsys):
    def run(script, *flags, name="run-job.sh"):
        (tmp_path / name).write_text(script)
        exit_code = main(["import", str(tmp_path / name), *flags])
        return Imported(exit_code, *capsys.readouterr(), tmp_path)

    return run
