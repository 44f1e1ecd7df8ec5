"""Make or reuse .venv. Usage: bootstrap.py [EXTRA]"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
NATIVE = ROOT / "graphsdk" / "runtime" / "engines" / "native"
# pip can die between a package's metadata and its files, so an unfinished install is never resumed.
UNFINISHED = VENV / "graphsdk-unfinished"


def fingerprint():
    # The path is part of it because the editable install points at this checkout.
    parts = [os.fsencode(ROOT)] + [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    # The install compiles the native engine, so it is repeated when that engine's sources change.
    parts += [path.read_bytes() for path in sorted(NATIVE.glob("core/*.[ch]")) + sorted(NATIVE.glob("build.py"))]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def stamp(extra):
    return VENV / f"graphsdk-installed-{extra or 'core'}"


def is_current(extra):
    return stamp(extra).is_file() and stamp(extra).read_text() == fingerprint()


def has_pip():
    return PYTHON.exists() and subprocess.run([PYTHON, "-c", "import pip"], capture_output=True).returncode == 0


def install(extra):
    print("Installing the requirements into .venv ...", file=sys.stderr)
    fresh = UNFINISHED.exists() or not has_pip()
    if fresh:
        shutil.rmtree(VENV, ignore_errors=True)
    VENV.mkdir(exist_ok=True)
    UNFINISHED.touch()
    if fresh:
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    pip = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--constraint", "constraints.txt"]
    log = subprocess.run(
        [*pip, "--editable", f".[{extra}]" if extra else "."],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if log.returncode:
        sys.exit(f"{log.stdout[-3000:]}\npip failed, as shown above. Mend the cause and run this again.")
    for done in {"", extra, "samples" if extra == "dev" else ""}:  # dev includes samples
        stamp(done).write_text(fingerprint())
    UNFINISHED.unlink()


def main(extra=""):
    with open(ROOT / ".venv.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if UNFINISHED.exists() or not PYTHON.exists() or not is_current(extra):
            install(extra)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit("Interrupted. The next run starts the install again.")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot make {VENV}: {error}\nOn Debian and Ubuntu, venv is the package python3-venv.")
