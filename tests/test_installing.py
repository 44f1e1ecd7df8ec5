"""Installing from a folder, from a git URL and with no compiler, and the .venv that the scripts make."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import GRAPHSDK, ROOT, run, write_script
from tiny_models import tiny_model

pytestmark = pytest.mark.slow

USE_THE_NATIVE_ENGINE = """
    b = gs.GraphBuilder()
    graph = b.build_and_reset([b.create_input(0, name="x", shape=[1, 2]) @ np.float32([[1], [10]])])
    print(gs.simulate(graph, {"x": [[2, 4]]}, engine="native")[0][0].item())
"""


def copy_checkout(target):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "core-*.so", "tests", "docs")
    return Path(shutil.copytree(ROOT, target, ignore=ignored)).absolute()


def install(requirement, **variables):
    """Return the variables with which Python uses what was installed."""
    options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", "site"]
    installed = run(sys.executable, "-m", "pip", "install", *options, requirement, **variables)
    assert installed.returncode == 0, installed.stderr
    variables = {"PYTHONPATH": os.pathsep.join([os.path.abspath("site"), sysconfig.get_path("purelib")])}
    assert str(ROOT) not in run(sys.executable, "-c", "import graphsdk; print(graphsdk.__file__)", **variables).stdout
    return variables


def test_an_install_from_a_git_url_has_the_samples_and_the_native_engine():
    checkout = copy_checkout("checkout")
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
        assert run("git", "-C", checkout, *arguments).returncode == 0
    variables = install(f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    assert Path("site/graphsdk/py.typed").exists()
    assert "[Success]" in run(*GRAPHSDK, "sample", **variables).stdout
    result = run(sys.executable, write_script(USE_THE_NATIVE_ENGINE), **variables)
    assert result.stdout == "42.0\n", result.stderr


def test_without_a_compiler_only_the_native_engine_is_missing(tmp_path_factory):
    Path("no programs").mkdir()
    checkout = copy_checkout("checkout")
    variables = install(checkout, PATH=os.path.abspath("no programs"), CC="")
    shutil.rmtree(checkout)
    assert "[Success]" in run(*GRAPHSDK, "sample", **variables).stdout
    model = tiny_model("llama", tmp_path_factory.getbasetemp())
    generate = [*GRAPHSDK, "generate", model, "--prompt", "a", "--max-new-tokens", 2]
    assert run(*generate, **variables).returncode == 0
    refused = run(*generate, "--engine", "native", **variables)
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert "no C compiler was found\n  install gcc or clang, and then install graphsdk again" in refused.stderr


BACKEND = """
import os, sys, zipfile

def build_editable(folder, *_):
    if os.environ.get("BREAK"):
        sys.exit("interrupted")
    with zipfile.ZipFile(f"{folder}/empty-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("empty-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: empty\\nVersion: 1\\n")
        wheel.writestr("empty-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("empty-1.dist-info/RECORD", "")
    return "empty-1-py3-none-any.whl"
"""


def test_the_venv_is_reused_renewed_and_repaired():
    """On a project with no requirements and a build backend of its own, so that nothing is downloaded."""
    project = Path("a project").absolute()
    shutil.copytree(ROOT / "scripts", project / "scripts")
    (project / "constraints.txt").touch()
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (project / "backend.py").write_text(BACKEND)

    def ensure(**variables):
        result = run("bash", "-c", 'source "$1/scripts/venv.sh"; ensure_venv', "-", project, **variables)
        return result.returncode, "Installing" in result.stderr

    assert [ensure(), ensure()] == [(0, True), (0, False)]
    (project / "constraints.txt").write_text("# changed\n")
    assert ensure(BREAK=1) == (1, True)
    (project / ".venv" / "half-written").touch()
    assert [ensure(), ensure()] == [(0, True), (0, False)]
    assert not (project / ".venv" / "half-written").exists()
