"""Compiling the core. The install runs this file by its path, so it imports nothing but the standard library.

To build by hand, in a checkout: `python graphsdk/runtime/engines/native/build.py`.
"""

import concurrent.futures
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "core"
FAILURE_NOTE = "why_not_built.txt"  # It takes the library's place after a build that failed.

# The flags of each instruction set, by the first word of the compiler's target. Each gets its own copy of the kernels.
_X86 = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mfma", "-mf16c"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
}
_ARM = {"neon": ["-march=armv8.2-a+dotprod"]}
_INSTRUCTION_SETS = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}
# simd.h says why contraction is off. Buffers change their type as the arena reuses them, hence no strict aliasing.
FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread"]
FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
_COMPILED_ONCE = ("run.c", "threads.c")


class BuildError(Exception):
    """The core cannot be compiled."""


def library_name() -> str:
    """Return the library's file name. It depends on the sources and the platform, so no other library is loaded."""
    digest = hashlib.sha256(" ".join([sys.platform, platform.machine(), *FLAGS]).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return f"core-{digest.hexdigest()[:12]}.so"


def find_compiler() -> list[str]:
    """Return the command that CC names, or else that of the first compiler on the path."""
    if named := shlex.split(os.environ.get("CC", "")):
        return named
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C compiler was found")


def _call(command: Sequence[str | Path]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the C compiler {command[0]} could not be started: {error.strerror}") from None
    if done.returncode:
        raise BuildError(f"the C compiler {command[0]} failed: {done.stderr.strip()[:2000] or done.returncode}")
    return done.stdout


def flags_by_instruction_set(compiler: Sequence[str]) -> dict[str, list[str]]:
    """Return the flags that select each instruction set that the compiler can write."""
    target = _call([*compiler, "-dumpmachine"]).partition("-")[0]
    found: dict[str, list[str]] = {"portable": []}
    for name, flags in _INSTRUCTION_SETS.get(target, {}).items():
        try:
            _call([*compiler, *flags, "-E", "-x", "c", os.devnull])
        except BuildError:
            continue
        found[name] = flags
    return {name: [*flags, f"-DINSTRUCTION_SET={name}", f"-DWITH_{name.upper()}"] for name, flags in found.items()}


def compile_core(output: Path, compiler: Sequence[str], flags: Sequence[str], link_arguments: Sequence[str]) -> None:
    """Compile the core with these further flags, and link it into `output`."""
    instruction_sets = flags_by_instruction_set(compiler)
    kernel_sources = [path for path in sorted(SOURCES.glob("*.c")) if path.name not in _COMPILED_ONCE]
    jobs = [(path, own_flags) for path in kernel_sources for own_flags in instruction_sets.values()]
    jobs += [(SOURCES / name, [f"-DHAS_{own.upper()}" for own in instruction_sets]) for name in _COMPILED_ONCE]
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [Path(folder, f"{index}.o") for index in range(len(jobs))]
        commands = [
            [*compiler, *FLAGS, *flags, *own_flags, "-c", str(source), "-o", str(target)]
            for (source, own_flags), target in zip(jobs, objects, strict=True)
        ]
        list(pool.map(_call, commands))
        _call([*compiler, *FLAGS, *flags, *objects, *link_arguments, "-lm", "-o", output])


def build(folder: Path) -> Path:
    """Put the library into the folder, or else a note that says why not. Return the path of whichever it is."""
    library = folder / library_name()
    note = folder / FAILURE_NOTE
    for outdated in {note, *folder.glob("core-*.so")} - {library}:
        outdated.unlink(missing_ok=True)
    if library.exists():
        return library
    try:
        with tempfile.TemporaryDirectory(dir=folder) as staging:  # Nobody must load a half-written library.
            unfinished = Path(staging, library.name)
            compile_core(unfinished, find_compiler(), flags=[], link_arguments=["-shared"])
            unfinished.replace(library)
    except BuildError as error:
        note.write_text(str(error), encoding="utf-8")
        return note
    return library


if __name__ == "__main__":
    result = build(FOLDER)
    if result.name == FAILURE_NOTE:
        sys.exit(result.read_text(encoding="utf-8"))
    print(f"built {result}")
