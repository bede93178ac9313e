"""The wheel itself, its types, and the manual's Python."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest
import tapline
from conftest import REPO, SMOL, command, python

WHEEL = Path(os.environ["TAPLINE_WHEEL"])
NOTEBOOKS = sorted((REPO / "docs/notebooks").glob("*.ipynb"))


def test_the_wheel_is_small_and_needs_only_numpy():
    assert WHEEL.stat().st_size < 40 << 20 and "-cp310-abi3-manylinux" in WHEEL.name
    with zipfile.ZipFile(WHEEL) as wheel:
        assert {"tapline/py.typed", "tapline/_native.pyi"} <= set(wheel.namelist())
        metadata = wheel.read(f"tapline-{tapline.__version__}.dist-info/METADATA").decode()
    needs = re.findall(r"^Requires-Dist: ([\w-]+) ?([^ ;\n]*)(.*extra)?", metadata, re.MULTILINE)
    assert [name for name, _, extra in needs if not extra] == ["numpy"]
    assert {version for _, version, extra in needs if extra} == {f"=={tapline.__version__}"}
    for backend in (REPO / "python/backends").iterdir():
        assert f'\nversion = "{tapline.__version__}"' in (backend / "pyproject.toml").read_text()


def test_an_empty_environment_with_no_compiler_gets_from_pip_to_an_array(smol):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run([os.environ["OLDEST_PYTHON"], "-m", "venv", "venv"], env=environment, check=True)
    environment |= {"PATH": str(Path("venv/bin").absolute())}
    script = f"""
import sys, tapline
run = tapline.load({SMOL!r}).run("Hello", capture={{"h": {{"layers": "all"}}}})
print(sys.version_info[:2], run["h"].shape, len([getattr(tapline, name) for name in dir(tapline)]) > 15)
"""
    clock = time.monotonic()
    subprocess.run(["pip", "install", "--quiet", "--no-cache-dir", WHEEL], env=environment, check=True)
    printed = subprocess.check_output(["python", "-c", script], env=environment, text=True)
    print(f"from pip install to a first array: {time.monotonic() - clock:.1f} s")
    assert printed == "(3, 10) (1, 30, 576) True\n"
    assert (
        subprocess.check_output(["tapline", "--version"], env=environment, text=True).split()[1] == tapline.__version__
    )


def test_the_command_has_every_cpu_variant_and_starts_without_numpy():
    found = json.loads(command("inspect", SMOL, "--json").stdout)
    assert found["cpu"] == found["cpu_variants"][0] and len(found["cpu_variants"]) > 1
    assert python("import sys, tapline.__main__; print('numpy' in sys.modules)") == "False\n"


def test_an_installed_backend_is_found_and_one_in_the_working_folder_is_not():
    Path("site/tapline_cuda/lib").mkdir(parents=True)
    Path("site/tapline_cuda/lib/libtapline-cuda.so").write_text("no library")
    shutil.copytree("site/tapline_cuda", "tapline_cuda")
    script = """
        import os, sys, warnings
        sys.path.append(os.getcwd())
        import tapline
        warnings.simplefilter("ignore")
        print(tapline.load(TINY).info["gpu_problems"])
    """
    assert python(script) == "[]\n"
    installed = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(Path("site").absolute())])}
    assert "site/tapline_cuda/lib/libtapline-cuda.so" in python(script, **installed)
    listed = subprocess.check_output(["tapline", "inspect", SMOL], env=os.environ | installed, text=True)
    assert "site/tapline_cuda/lib/libtapline-cuda.so" in listed


def test_the_types_of_the_keys_are_those_of_the_schema():
    script = [sys.executable, REPO / "scripts/python_keys.py"]
    generated = subprocess.check_output(script, input=command("schema").stdout, text=True)
    assert generated == Path(tapline.keys.__file__).read_text(), "run `make python-keys`"


def mypy(source):
    Path("checked.py").write_text(source)
    options = ["--strict", "--config-file", REPO / "mypy.ini"]
    return subprocess.run(["mypy", *options, "checked.py"], capture_output=True, text=True).stdout


def test_the_stubs_match_the_extension_module_and_catch_wrong_keys():
    Path("allowed").write_text("tapline._native.__all__\n")
    stubtest = [sys.executable, "-m", "mypy.stubtest", "--ignore-disjoint-bases", "--allowlist", "allowed"]
    subprocess.run([*stubtest, "--mypy-config-file", REPO / "mypy.ini", "tapline._native"], check=True)
    printed = mypy("""import numpy, tapline
model = tapline.load("a.gguf", weights="f32", session={"threads": 2})
model.run("a", capture={"h": {"layers": {"from": 1}, "tokens": ["last", {"text": "a"}]}})["h"].mean()
model.run("a", steer={"s": {"vector": numpy.ones(3)}, "t": {"call": lambda rows, at: rows * at.position}})
tapline.load("a.gguf", weights="f8")
model.run("a", capture={"h": {"layer": 1}})
model.run("a", generate={"max_tokens": "many"})
model.stream("a", templte="a")
""")
    assert sorted(set(re.findall(r"^checked.py:(\d+): error", printed, re.MULTILINE))) == ["5", "6", "7", "8"], printed


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_finds_what_it_says(path):
    notebook = nbformat.read(path, as_version=4)
    assert mypy("\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")).startswith("Success")
    notebook.cells.append(nbformat.v4.new_code_cell((REPO / f"tests/python/notebooks/{path.stem}.txt").read_text()))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output for output in outputs if output.get("name") == "stderr"] == []


def test_a_notebook_gets_a_bar_and_a_report_in_which_text_stays_text():
    source = f"""
import time, tapline
steer = {{"s": {{"layers": 0, "call": lambda rows, _: time.sleep(0.3) or rows}}}}
model = tapline.load({SMOL!r}, session={{"sequences": 1}}, progress=False)
model.run(['"></iframe><b>', "b", "c", "d"], capture={{"h": {{"layers": 0}}}}, steer=steer).show()
"""
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            shown.append(message["content"].get("data", {}).get("text/html"))
            return super().process_message(message, cell, index)

    Client(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), timeout=600).execute()
    *bars, cleared, report = (markup for markup in shown if markup is not None)
    assert bars and all(it.startswith("<progress") and "/4 prompts" in it for it in bars) and cleared == ""
    assert report.startswith('<iframe sandbox="allow-scripts"') and report.count("<") == 2 and "/iframe&gt;" in report


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_python_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (REPO / page).read_text(), re.DOTALL)
    shutil.copytree(REPO / "pipelines", "pipelines", ignore=shutil.ignore_patterns("runs"))
    assert "import tapline" in blocks[0]
    python("\n".join(blocks))
