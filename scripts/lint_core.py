"""Check the native engine's C with clang-format, and with clang-tidy for each instruction set of this platform.

Run it with the Python of .venv, which has both tools.
"""

import concurrent.futures
import subprocess
import sys
from pathlib import Path

from graphsdk.runtime.engines.native import build

TOOLS = Path(sys.executable).parent


def passes(command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        print(done.stdout)
    return done.returncode == 0


def main():
    instruction_sets = build.flags_by_instruction_set(build.find_compiler())
    common_flags = [*build.FLAGS, "-Wall", "-Wextra", *(f"-DHAS_{name.upper()}" for name in instruction_sets)]
    commands = [[TOOLS / "clang-format", "--dry-run", "--Werror", *build.SOURCES.glob("*.[ch]")]]
    for flags in instruction_sets.values():
        commands.append([TOOLS / "clang-tidy", "--quiet", *build.SOURCES.glob("*.c"), "--", *common_flags, *flags])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(passes, commands))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
