"""Try the core, and each extra without the others, at the lowest versions that pyproject.toml admits.

Run it with the Python of .venv, whose torch it borrows. The environments are made in .smoke/ as layers, each
of which sees those before it: torch, the core, and the extras. The tests are tests/smoke/<name>.py.
"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
SMOKE = ROOT / ".smoke"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = {
    name: requirements
    for name, requirements in PYPROJECT["project"]["optional-dependencies"].items()
    if name not in ("dev", "bench")  # These are for work on graphsdk itself, at the versions in constraints.txt.
}
# The extras of each test. Packed weights on onnxruntime need two.
TESTS = {"core": [], **{extra: [extra] for extra in EXTRAS}, "packed": ["fast", "models"]}
BORROWED = ["torch", "sympy", "mpmath", "networkx"]  # torch, and the largest of its own requirements
SECONDS = 900


def lowest_versions(requirements):
    """The lower bound of each requirement, by the package's name."""
    versions = {}
    for requirement in map(Requirement, requirements):
        bounds = [clause.version for clause in requirement.specifier if clause.operator in (">=", "==")]
        if not bounds:
            sys.exit(f"pyproject.toml gives {requirement} no lower bound; add one with >=")
        versions[requirement.name] = max(bounds, key=Version)
    return versions


def pins(requirements):
    return [f"{name}=={version}" for name, version in lowest_versions(requirements).items()]


def run(*command, cwd=ROOT):
    # PYTHONPATH could put this checkout, or newer packages, before what is installed.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"ORT_DISABLE_TELEMETRY": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    subprocess.run(list(map(str, command)), cwd=cwd, env=environment, check=True, timeout=SECONDS)


class Environment:
    def __init__(self, name, layers_below=()):
        """pip takes what it finds in the layers below as installed, and never changes them."""
        folder = SMOKE / name
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (packages / "layers.pth").write_text("".join(f"{layer}\n" for layer in layers_below))
        self.layers = [packages, *layers_below]

    def install(self, *requirements):
        run(sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet", "--no-compile", *requirements)


def borrow_torch():
    """A folder of links to this environment's torch, which is too large to install again."""
    folder = SMOKE / "torch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # A CUDA build of torch keeps its libraries in further packages.
    cuda = [
        package.name
        for package in importlib.metadata.distributions()
        if package.name.startswith(("nvidia", "cuda", "triton"))
    ]
    for package in map(importlib.metadata.distribution, BORROWED + cuda):
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / entry).exists():
                (folder / entry).symlink_to(package.locate_file(entry))
    return folder


def build_wheel():
    builder = Environment("build")
    builder.install(*pins(PYPROJECT["build-system"]["requires"]))
    run(builder.python, "-m", "hatchling", "build", "--target", "wheel", "--directory", SMOKE / "build")
    (wheel,) = (SMOKE / "build").glob("*.whl")
    return wheel


def passes(name, environment):
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="graphsdk-smoke-") as folder:
        try:
            run(environment.python, ROOT / "tests" / "smoke" / f"{name}.py", cwd=folder)
        except subprocess.SubprocessError as error:
            print(f"{name}: FAILED: {error}", flush=True)
            return False
    print(f"{name}: passed in {time.monotonic() - start:.0f} s", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="NAME", nargs="*", default=list(TESTS), help=f"default: {' '.join(TESTS)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(TESTS):
        parser.error(f"there is no smoke test {min(unknown)!r}; choose among {', '.join(TESTS)}")

    wheel, core_pins = build_wheel(), pins(PYPROJECT["project"]["dependencies"])
    print(f"core: {' '.join(core_pins)}", flush=True)
    environments = {"core": Environment("core", [borrow_torch()])}
    environments["core"].install(wheel, *core_pins)
    failed = []
    for name in names:
        if name not in environments:
            own_pins = pins([requirement for extra in TESTS[name] for requirement in EXTRAS[extra]])
            print(f"{name}: {' '.join(own_pins)}", flush=True)
            ready = [environments[extra].layers[0] for extra in TESTS[name] if extra in environments]
            environments[name] = Environment(name, [*ready, *environments["core"].layers])
            # With the core's pins again, an extra that needs a newer core package fails here.
            environments[name].install(*own_pins, *core_pins)
        if not passes(name, environments[name]):
            failed.append(name)
    if failed:
        sys.exit(f"At the lowest versions, these failed: {', '.join(failed)}. Mend the code, or raise the bound.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.SubprocessError as error:
        sys.exit(f"Cannot make the environments, as shown above: {error}")
