"""Two servers, as two network namespaces that the tests make and join with a link."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

HOSTS = ["198.18.0.1", "198.18.0.2"]  # They exist only inside the namespaces.
SECOND_LINK = ["198.18.1.1", "198.18.1.2"]


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True, timeout=20).stdout


@contextlib.contextmanager
def two_namespaces():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root, and ip from iproute2")
    names = [f"graphsdk-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        for link, addresses in (("main0", HOSTS), ("fast0", SECOND_LINK)):
            ip(f"link add {link} netns {names[0]} type veth peer {link} netns {names[1]}")
            for name, address in zip(names, addresses, strict=True):
                ip(f"-n {name} address add {address}/24 dev {link}")
                ip(f"-n {name} link set {link} up")
        yield names


def inside(space):
    """The start of a command that runs in a namespace. A file `<space>.hosts` is /etc/hosts for that command alone."""
    command = ["ip", "netns", "exec", space]
    if Path(hosts := f"{space}.hosts").exists():
        command += ["sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"]
    return command


def sent_on(space, link):
    return int(ip(f"netns exec {space} cat /sys/class/net/{link}/statistics/tx_bytes"))
