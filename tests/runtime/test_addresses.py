"""Which address a host name is listened on. The resolver is replaced here; test_servers.py uses the real one."""

import socket

import pytest
from support import DATA

from graphsdk import ConfigError
from graphsdk.runtime.transport import addresses
from graphsdk.topology import read_table
from graphsdk.topology.place import Place


@pytest.mark.parametrize(
    ("host", "resolved", "listened_on"),
    [
        ("node0", ["127.0.1.1"], "0.0.0.0"),
        ("node0", ["::1", "127.0.0.2"], "0.0.0.0"),
        ("node0", ["::1"], "::"),
        ("node0", ["198.18.0.1"], "198.18.0.1"),
        ("localhost", ["127.0.0.1"], "127.0.0.1"),
        ("Localhost.localdomain.", ["127.0.0.1"], "127.0.0.1"),
        ("127.1", ["127.0.0.1"], "127.0.0.1"),
        ("127.0.1.1", ["127.0.1.1"], "127.0.1.1"),
    ],
)
def test_only_an_explicit_loopback_stays_on_loopback(monkeypatch, host, resolved, listened_on):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (ip, 0)) for ip in resolved])
    assert addresses.listening_address(host) == listened_on


def test_a_master_addr_that_is_no_host_name(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "node0..cluster")
    with pytest.raises(ConfigError, match="MASTER_ADDR is 'node0..cluster'"):
        addresses.meeting_point(Place(read_table(DATA / "rank_tables" / "two-servers.json"), 0, one_machine=False))
