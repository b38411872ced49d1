"""The scripts that keep the repository in order."""

import inspect
import re
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import farspan
from processes import run

ROOT = Path(__file__).resolve().parent.parent


def test_the_include_check_names_each_breach_of_the_layering(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "farspan_folder(low TORCH)\nfarspan_folder(plain)\nfarspan_folder(plain/high TORCH)\n"
    )
    sources = {
        "low/a.h": '#include <ATen/ATen.h>\n#include "plain/b.h"\n',
        "plain/b.h": '#include <vector>\n#include "low/a.h"\n#include <c10/core/Device.h>\n',
        "plain/high/gpu/c.cpp": '#include "low/a.h"\n#include "plain/b.h"\n',
        "stray/d.h": "",
    }
    for name, text in sources.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(text)
    output = run([sys.executable, ROOT / "scripts/check_includes.py", tmp_path], 1)
    places = [line.split(": ")[0] for line in output.splitlines()]
    assert places == ["src/low/a.h:2", "src/plain/b.h:2", "src/plain/b.h:3", "src/stray/d.h"]


def test_the_reference_of_flags_is_current():
    def tables(text):
        # The layout of --help differs between versions of CLI11.
        return text.partition("## farspan export")[0]

    generated = run([sys.executable, ROOT / "scripts/flag_reference.py"])
    assert (
        "| `--lr X` | The peak learning rate | 0.0001 | train, coordinator | edge, shared, resume |"
        in generated
    )
    assert tables((ROOT / "docs/flags.md").read_text()) == tables(generated), "run make docs"


@pytest.mark.parametrize("name", [*farspan.__all__, "lightning.FarspanStrategy"])
def test_the_api_reference_has_each_name_with_its_parameters(name):
    reference = (ROOT / "docs/api.md").read_text()
    (listed,) = re.findall(rf"^### `{name}\((.*)\)`$", reference, re.MULTILINE)
    parameters = inspect.signature(attrgetter(name)(farspan)).parameters
    assert re.findall(r"(?:^|, )(\w+)", listed) == list(parameters)
