"""The native engine's other tests again: on each further instruction set, under qemu, and under sanitizers."""

import os
import platform
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, run

from graphsdk.runtime.engines.native import build, library

pytestmark = pytest.mark.slow

FOREIGN_CORE = Path(__file__).with_name("foreign_core")
KERNELS = ["runtime/native/test_native_kernels.py"]
RANDOM_GRAPHS = ["builder/test_sizes.py", "transforms/test_passes.py", "transforms/test_shard.py"]
OPERATORS = [*KERNELS, *RANDOM_GRAPHS, "ops", "transforms/grad/test_rules.py", "transforms/test_quantize.py"]
RANKS = ["runtime/test_session.py", "runtime/test_faults.py", "runtime/native/test_native_engine.py"]


def rerun(paths, *options, **variables):
    """Run those tests in the paths that have the native engine in their names."""
    selection = ["-k", "native and not hundred_thousand_nodes", *(ROOT / "tests" / path for path in paths)]
    options = ["-q", "-x", "--tb=short", "-p", "no:cacheprovider", "--basetemp", os.path.abspath("rerun"), *options]
    result = run(sys.executable, "-m", "pytest", *options, *selection, **variables)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]


def compile_runner(compiler, *flags):
    runner = Path("runner").absolute()
    build.compile_core(runner, [compiler], flags, [f"-I{build.SOURCES}", str(FOREIGN_CORE / "runner.c")])
    return runner


def rerun_in(runner_command, paths):
    rerun(paths, "-m", "not slow", PYTHONPATH=FOREIGN_CORE, TEST_RUNNER=runner_command)


@pytest.mark.parametrize("paths", [OPERATORS, RANKS], ids=["operators", "ranks"])
@pytest.mark.parametrize("name", library.available_instruction_sets()[1:])
def test_an_instruction_set_that_is_not_the_default(name, paths):
    rerun(paths, TEST_INSTRUCTION_SET=name)


def test_arm_under_qemu():
    compiler, qemu = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if not shutil.which(compiler) or not shutil.which(qemu):
        pytest.skip(f"{compiler} or {qemu} is not on PATH; .ci/run installs them")
    runner = compile_runner(compiler, "-static", "-Wall", "-Wextra", "-Werror")
    rerun_in(f"{qemu} -cpu max {runner} neon", OPERATORS)
    # This processor has no dot products, so it must be refused NEON, and meet none in the portable kernels.
    assert "lacks this instruction set" in run(qemu, "-cpu", "cortex-a53", runner, "neon").stderr
    rerun_in(f"{qemu} -cpu cortex-a53 {runner} portable", KERNELS)


def test_under_the_sanitizers():
    runner = compile_runner("gcc", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    default, *others = library.available_instruction_sets()
    rerun_in(f"{runner} {default}", OPERATORS)
    for name in others:
        rerun_in(f"{runner} {name}", KERNELS)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86-64")
@pytest.mark.skipif("avx512" in library.available_instruction_sets(), reason="the real instructions are tested")
def test_the_tiles_of_avx512_with_its_instructions_emulated(monkeypatch):
    """The kernels of 16 lanes take the place of the portable ones, which no check of the processor refuses."""
    flags = ["-DINSTRUCTION_SET=portable", "-DWITH_AVX512", f"-I{FOREIGN_CORE / 'emulated_avx512'}"]
    monkeypatch.setattr(build, "flags_by_instruction_set", lambda compiler: {"portable": flags})
    rerun_in(f"{compile_runner('gcc', '-O1')} portable", KERNELS)
