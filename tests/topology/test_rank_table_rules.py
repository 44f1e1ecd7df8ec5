"""Each rule of each dialect, broken in a table that is otherwise valid. Remedies are followed to the letter."""

import copy
import json
import re
from pathlib import Path

import pytest

from graphsdk.topology import inspect_table

ABSENT = object()
ALL_FOR_1_0 = ["910", "300I Duo", "A2", "A3"]


def version_1_0(*ranks_by_server):
    servers = [
        {
            "server_id": f"box{at}",
            "device": [
                {"rank_id": str(rank), "device_id": str(device), "device_ip": f"127.1.0.{rank + 1}"}
                for device, rank in enumerate(ranks)
            ],
        }
        for at, ranks in enumerate(ranks_by_server)
    ]
    return {"version": "1.0", "status": "completed", "server_count": str(len(servers)), "server_list": servers}


def version_1_2(*servers_by_pod):
    table = version_1_0(*([2 * at, 2 * at + 1] for at in range(sum(map(len, servers_by_pod)))))
    for server in table["server_list"]:
        for card in server["device"]:
            card["super_device_id"] = card["rank_id"]
    pods = [
        {"super_pod_id": str(at), "server_list": [{"server_id": f"box{server}"} for server in servers]}
        for at, servers in enumerate(servers_by_pod)
    ]
    return table | {"version": "1.2", "super_pod_list": pods}


def address(text="127.1.0.1"):
    return {"addr_type": "IPV4", "addr": text, "ports": ["0/4"]}


def level(layer, name, addresses=()):
    net_type = "CLOS" if layer else "TOPO_FILE_DESC"
    return {"net_layer": layer, "net_instance_id": name, "net_type": net_type, "rank_addr_list": list(addresses)}


def version_2_0(*ranks_by_server):
    ranks = [
        {
            "rank_id": rank,
            "local_id": device,
            "device_id": device,
            "level_list": [level(0, f"box{at}", [address(f"127.1.0.{rank + 1}")]), level(1, "all")],
        }
        for at, ranks in enumerate(ranks_by_server)
        for device, rank in enumerate(ranks)
    ]
    return {"version": "2.0", "rank_count": len(ranks), "rank_list": ranks}


def legacy(instances, counts):
    group = {"group_name": "job", "instance_count": str(len(instances)), "instance_list": instances} | counts
    return {"status": "completed", "group_count": "1", "group_list": [group]}


def cloud(*cards_by_server):
    instances = [
        {
            "pod_name": f"job-{at}",
            "server_id": f"box{at}",
            "devices": [{"device_id": str(device), "device_ip": f"127.1.{at}.{device}"} for device in range(cards)],
        }
        for at, cards in enumerate(cards_by_server)
    ]
    return legacy(instances, {"device_count": str(sum(cards_by_server))})


def lab(*ranks_by_server):
    instances = [
        {
            "rank_id": str(rank),
            "server_id": f"box{at}",
            "devices": [{"device_id": str(device), "device_ip": f"127.1.{at}.{device}"}],
        }
        for at, ranks in enumerate(ranks_by_server)
        for device, rank in enumerate(ranks)
    ]
    table = legacy(instances, {"device_num": str(len(instances)), "server_num": str(len(ranks_by_server))})
    nics = {"para_plane_nic_location": "device", "para_plane_nic_num": "1", "para_plane_nic_name": ["eth0"]}
    return table | {"deploy_mode": "lab", "board_id": "0x0000", "chip_info": "910"} | nics


def edit(table, *changes):
    """A copy with each JSON path set to the value that follows it."""
    table = copy.deepcopy(table)
    for path, value in zip(changes[::2], changes[1::2], strict=True):
        *way, last = [int(key) if key.isdigit() else key for key in re.findall(r"\w+", path)]
        place = table
        for key in way:
            place = place[key]
        if value is ABSENT:
            del place[last]
        else:
            place[last] = value
    return table


def inspect(table, chip=None):
    Path("t.json").write_text(json.dumps(table))
    return inspect_table("t.json", chip)


def literal_remedies(message):
    """The values that a message says to put at its path."""
    remedy = message.partition(": ")[2]
    starts = [match.end() for match in re.finditer(r'\bwrite |\badd "\w+": ', remedy)]
    values = [json.JSONDecoder().raw_decode(remedy, start)[0] for start in starts]
    return [*values, ABSENT] if "leave the field out" in remedy else values


ONE, TWO, POD, PODS = version_1_0([0, 1]), version_1_0([0, 1], [2, 3]), version_1_2([0, 1]), version_1_2([0], [1])
A5, CLOUD, LAB = version_2_0([0, 1], [2, 3]), cloud(2, 2), lab([0, 1], [2, 3])
SERVER, CARD, SECOND_CARD = "$.server_list[0]", "$.server_list[0].device[0]", "$.server_list[0].device[1]"
RANK, GROUP = "$.rank_list[0]", "$.group_list[0]"
LEVEL, UPPER_LEVEL = f"{RANK}.level_list[0]", f"{RANK}.level_list[1]"
ADDRESS, INSTANCE = f"{LEVEL}.rank_addr_list[0]", f"{GROUP}.instance_list[0]"
WITH_HOSTS = edit(TWO, f"{SERVER}.host_ip", "127.0.0.2", "$.server_list[1].host_ip", "127.0.0.3")
HOST_FOR_CARD = edit(WITH_HOSTS, f"{CARD}.device_ip", ABSENT)

# The table still runs: a valid table, a path, the value put there, and words of the warning about that path.
WARNINGS = [
    (ONE, "$.status", ABSENT, "is missing"),
    (ONE, "$.status", "Completed ", "completed"),
    (ONE, "$.version", ABSENT, "for a legacy one"),
    (ONE, "$.version", 1.0, "wants a string"),
    (ONE, "$.server_count", ABSENT, "demands"),
    (ONE, "$.server_count", None, "is null"),
    (ONE, "$.server_count", 1, "wants a string"),
    (ONE, f"{SERVER}.server_id", 7, "wants a string"),
    (ONE, f"{SERVER}.server_id", "x" * 65, "at most 64"),
    (ONE, f"{SERVER}.host_ip", "reserve", "not an IP address"),
    (ONE, f"{SERVER}.host_ip", "", "not an IP address"),
    (ONE, f"{SERVER}.host_ip", None, "no null"),
    (ONE, f"{SERVER}.host_ip", "127.0.0.2,127.0.0.3", "one address"),
    (WITH_HOSTS, "$.server_list[1].host_ip", "::1", "mixes IPv4 and IPv6"),
    (HOST_FOR_CARD, f"{SERVER}.host_ip", "reserve", "not an IP address"),
    (ONE, f"{CARD}.rank_id", 0, "wants a string"),
    (ONE, f"{CARD}.device_id", 0, "wants a string"),
    (ONE, f"{CARD}.device_id", " 0", "wants a string"),
    (ONE, f"{CARD}.device_ip", "-.-.-.-", "leave the field out"),
    (ONE, f"{CARD}.device_ip", 5, "not an IP address"),
    (ONE, f"{CARD}.device_ip", None, "no null"),
    (ONE, f"{CARD}.device_ip", "127.1.0.1 ", "no spaces"),
    (ONE, f"{CARD}.device_ip", "127.1.0.1,127.1.0.1", "appears twice"),
    (ONE, f"{CARD}.device_ip", "127.1.0.1,::1", "mixes IPv4 and IPv6"),
    (ONE, f"{SECOND_CARD}.device_ip", "127.1.0.9,127.1.0.1", "has the same"),
    (TWO, "$.server_list[1].device[0].device_ip", "127.1.0.1", "has the same"),
    (TWO, "$.server_list[1].device[0].device_ip", "::1", "mixes IPv4 and IPv6"),
    (TWO, f"{CARD}.device_ip", "-.-.-.-", "not an IP address"),
    (WITH_HOSTS, f"{CARD}.device_ip", "-.-.-.-", "leave the field out"),
    (TWO, f"{CARD}.device_ip", ABSENT, "several servers"),
    (TWO, f"{CARD}.device_ip", "", "several servers"),
    (edit(TWO, "$.super_pod_list", []), f"{CARD}.device_ip", ABSENT, "several servers"),
    (PODS, f"{CARD}.device_ip", ABSENT, "several servers"),
    *[
        (ONE, f"{CARD}.{port}", value, words)
        for port in ("device_port", "host_port", "backup_device_port")
        for value, words in [("0", "1 to 65535"), ("65536", "1 to 65535"), (80, "a string"), ("", "give a port")]
    ],
    (edit(ONE, f"{CARD}.host_port", "80"), f"{SECOND_CARD}.host_port", "80", "has the same"),
    (ONE, f"{CARD}.backup_device_ip", "x", "not an IP address"),
    (ONE, f"{CARD}.backup_device_ip", "127.1.0.1", "sibling"),
    (POD, "$.version", "1.0", "only version 1.2"),
    (POD, "$.version", ABSENT, "for a legacy one"),
    (POD, "$.super_pod_list", {}, "give a list"),
    (POD, "$.super_pod_list[0].super_pod_id", 0, "wants a string"),
    (PODS, "$.super_pod_list[1].super_pod_id", "0", "has the same"),
    (PODS, "$.super_pod_list", PODS["super_pod_list"][:1], 'no super pod lists the server "box1"'),
    (POD, f"{CARD}.super_device_id", ABSENT, "needs it"),
    (POD, f"{CARD}.super_device_id", 0, "wants a string"),
    (POD, "$.server_list[1].device[0].super_device_id", "0", "has the same"),
    (edit(POD, "$.super_pod_list", ABSENT), f"{CARD}.super_device_id", "x", "whole number"),
    (A5, "$.version", 2, "wants a string"),
    (A5, "$.version", ABSENT, "for a legacy one"),
    (A5, "$.status", None, "no null"),
    (A5, "$.rank_count", ABSENT, "demands"),
    (A5, "$.rank_count", "4", "wants a number"),
    *[(A5, f"{RANK}.{key}", "0", "wants a number") for key in ("rank_id", "local_id", "device_id")],
    (A5, f"{RANK}.local_id", ABSENT, "needs it"),
    (A5, f"{RANK}.local_id", 65, "0 to 64"),
    (A5, f"{RANK}.device_id", 65, "0 to 64"),
    (A5, f"{RANK}.device_port", "80", "wants a number"),
    (A5, f"{RANK}.host_port", 65536, "1 to 65535"),
    (A5, f"{RANK}.level_list", [level(layer, "box0") for layer in [*range(8), 7]], "at most 8"),
    (A5, f"{RANK}.level_list", [level(1, "all"), level(0, "box0")], "rise from 0"),
    (A5, f"{RANK}.level_list", [level(0, "box0"), level(0, "box0")], "rise from 0"),
    (A5, f"{UPPER_LEVEL}.net_layer", 8, "0 to 7"),
    (A5, f"{UPPER_LEVEL}.net_layer", "1", "wants a number"),
    (A5, f"{UPPER_LEVEL}.net_instance_id", ABSENT, "give a name"),
    (A5, f"{UPPER_LEVEL}.net_instance_id", 1, "wants a string"),
    (A5, f"{LEVEL}.net_type", ABSENT, "is missing"),
    (A5, f"{LEVEL}.net_type", "CLOS", "layer 0"),
    (A5, f"{UPPER_LEVEL}.net_type", "MESH", "two types"),
    (A5, f"{LEVEL}.rank_addr_list", ABSENT, "needs the list"),
    (A5, f"{LEVEL}.rank_addr_list", "", "needs the list"),
    (A5, f"{LEVEL}.rank_addr_list", [address()] * 25, "at most 24"),
    (A5, f"{ADDRESS}.addr_type", ABSENT, '"EID", "IPV4" or "IPV6"'),
    (A5, f"{ADDRESS}.addr_type", "ipv4", '"EID", "IPV4" or "IPV6"'),
    (A5, f"{ADDRESS}.addr_type", "IPV6", "another type"),
    (A5, f"{ADDRESS}.addr", ABSENT, "needs it"),
    (A5, f"{ADDRESS}.addr", "x.x.x.x", "not an IP address"),
    (A5, f"{ADDRESS}.addr", "", "not an IP address"),
    (edit(A5, f"{ADDRESS}.addr_type", "EID"), f"{ADDRESS}.addr", 5, "wants a string"),
    (A5, "$.rank_list[2].level_list[0].rank_addr_list[0].addr", "::1", "mixes IPv4 and IPv6"),
    (A5, f"{ADDRESS}.ports", ABSENT, "give a list"),
    (A5, f"{ADDRESS}.ports", "0/4", "give a list"),
    (A5, f"{ADDRESS}.ports[0]", 4, "die/port"),
    (A5, f"{ADDRESS}.ports[0]", "4", "die/port"),
    *[
        row
        for table in (CLOUD, LAB)
        for row in [
            (table, "$.status", ABSENT, "is missing"),
            (table, "$.version", None, "no null"),
            (table, "$.group_count", ABSENT, "demands"),
            (table, "$.group_count", 1, "wants a string"),
            (table, f"{GROUP}.group_name", ABSENT, "give a string"),
            (table, f"{GROUP}.group_name", 1, "wants a string"),
            (table, f"{GROUP}.instance_count", ABSENT, "demands"),
            (table, f"{INSTANCE}.devices[0].device_id", 0, "wants a string"),
            (table, f"{INSTANCE}.devices[0].device_id", "8", "at most 7"),
            (table, f"{INSTANCE}.devices[0].device_ip", ABSENT, "several servers"),
            (table, f"{INSTANCE}.devices[0].device_ip", "", "several servers"),
            (table, f"{INSTANCE}.devices[0].device_ip", "-", "not an IP address"),
            (table, f"{GROUP}.instance_list[1].devices[0].device_ip", "127.1.0.0", "has the same"),
            (table, f"{GROUP}.instance_list[1].devices[0].device_ip", "::1", "mixes IPv4 and IPv6"),
        ]
    ],
    (cloud(2), f"{INSTANCE}.devices[0].device_ip", ABSENT, "needs the field"),
    (cloud(2), f"{INSTANCE}.devices[0].device_ip", "-", "not an IP address"),
    (CLOUD, f"{GROUP}.device_count", ABSENT, "demands"),
    (CLOUD, f"{INSTANCE}.pod_name", ABSENT, "is missing"),
    (CLOUD, f"{INSTANCE}.pod_name", 0, "wants a string"),
    (CLOUD, f"{GROUP}.instance_list[1].pod_name", "job-0", "has the same"),
    (LAB, "$.deploy_mode", True, "give a name"),
    (LAB, "$.para_plane_nic_location", ABSENT, "is missing"),
    (LAB, "$.para_plane_nic_location", "host", "own NICs"),
    (LAB, "$.board_id", 0, "wants a string"),
    (LAB, "$.chip_info", 910, "wants a string"),
    (LAB, "$.para_plane_nic_num", "2", "lists 1 NICs"),
    (LAB, "$.para_plane_nic_name", "eth0", "give a list"),
    (LAB, "$.para_plane_nic_name[0]", 0, "wants a string"),
    (LAB, f"{GROUP}.device_num", ABSENT, "demands"),
    (LAB, f"{GROUP}.server_num", ABSENT, "demands"),
    (LAB, f"{INSTANCE}.rank_id", 0, "wants a string"),
]

# The table cannot run.
ERRORS = [
    (ONE, "$.status", "initializing", "still writing"),
    (ONE, "$.status", "failed", "completed"),
    (A5, "$.status", "initializing", "still writing"),
    (ONE, "$.version", "1.1", "CPU and NPU"),
    (ONE, "$.version", "3.0", "graphsdk reads"),
    (ONE, "$.version", "2.0", "this table has a server_list"),
    (A5, "$.version", "1.0", "this table has a rank_list"),
    (CLOUD, "$.version", "1.0", "this table has a group_list"),
    (CLOUD, "$.version", "0.1", "graphsdk reads"),
    (ONE, "$.server_list", ABSENT, "the right file"),
    (ONE, "$.server_list", [], "at least one server"),
    (ONE, "$.server_count", "0", "lists 1 servers"),
    (ONE, "$.server_count", "one", "lists 1 servers"),
    (POD, "$.server_count", "3", "lists 2 servers"),
    (ONE, f"{SERVER}.server_id", ABSENT, "give a name"),
    (ONE, f"{SERVER}.server_id", "", "give a name"),
    (TWO, "$.server_list[1].server_id", "box0", "give each server its own"),
    (ONE, f"{SERVER}.device", ABSENT, "at least one card"),
    (ONE, f"{SERVER}.device", [], "at least one card"),
    (ONE, CARD, None, "is null"),
    *[(ONE, f"{CARD}.rank_id", value, "whole number") for value in (ABSENT, "-1", True)],
    (ONE, f"{CARD}.rank_id", "2", "out of range"),
    (ONE, f"{SECOND_CARD}.rank_id", "0", "appears twice"),
    (ONE, f"{CARD}.device_id", ABSENT, "whole number"),
    (ONE, f"{SECOND_CARD}.device_id", "0", "appears twice"),
    (ONE, f"{CARD}.device_port", "http", "1 to 65535"),
    (POD, "$.super_pod_list[0].super_pod_id", ABSENT, "give a name"),
    (POD, "$.super_pod_list[0].server_list", ABSENT, "at least one server"),
    (POD, "$.super_pod_list[0].server_list[1].server_id", "box9", "no such server"),
    (PODS, "$.super_pod_list[1].server_list[0].server_id", "box0", "in only one super pod"),
    (A5, "$.rank_count", 3, "lists 4 ranks"),
    (A5, "$.rank_list", [], "at least one rank"),
    *[(A5, f"{RANK}.{key}", ABSENT, "whole number") for key in ("rank_id", "device_id")],
    (A5, f"{RANK}.rank_id", 4, "out of range"),
    (A5, "$.rank_list[1].device_id", 0, "appears twice"),
    (A5, f"{RANK}.level_list", ABSENT, "at least one level"),
    (A5, f"{RANK}.level_list", [level(1, "all")], "net_layer 0"),
    (A5, f"{LEVEL}.net_layer", ABSENT, "whole number"),
    (A5, f"{LEVEL}.net_instance_id", ABSENT, "give a name"),
    *[
        row
        for table in (CLOUD, LAB)
        for row in [
            (table, "$.group_count", "2", "lists 1 groups"),
            (table, "$.group_list", [], "at least one group"),
            (table, f"{GROUP}.instance_count", "9", "instances"),
            (table, f"{GROUP}.instance_list", ABSENT, "at least one instance"),
            (table, f"{INSTANCE}.server_id", ABSENT, "give a name"),
            (table, f"{INSTANCE}.devices", ABSENT, "at least one card"),
            (table, f"{INSTANCE}.devices[0].device_id", ABSENT, "whole number"),
        ]
    ],
    (CLOUD, f"{GROUP}.device_count", "8", "lists 4 cards"),
    (CLOUD, f"{INSTANCE}.devices[1].device_id", "0", "appears twice"),
    (LAB, f"{GROUP}.device_num", "8", "lists 4 cards"),
    (LAB, f"{GROUP}.server_num", "1", "lists 2 servers"),
    (LAB, f"{INSTANCE}.rank_id", ABSENT, "whole number"),
    (LAB, f"{GROUP}.instance_list[1].rank_id", "0", "appears twice"),
    (LAB, f"{INSTANCE}.devices", [{"device_id": "0"}, {"device_id": "7"}], "an instance is one rank"),
]


def case_name(value):
    return value.removeprefix("$.") if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("kind", "valid", "path", "value", "words"),
    [("warnings", *row) for row in WARNINGS] + [("errors", *row) for row in ERRORS],
    ids=case_name,
)
def test_a_broken_rule_is_named_and_its_remedy_works(kind, valid, path, value, words):
    control = inspect(valid)
    assert control.errors + control.warnings == []

    broken = edit(valid, path, value)
    report = inspect(broken)
    assert (report.table is None) == (kind == "errors")
    (message,) = [
        message for message in getattr(report, kind) if message.startswith(f"{path} is ") and words in message
    ]

    for remedy in literal_remedies(message):
        mended = inspect(edit(broken, path, remedy))
        assert mended.errors + mended.warnings == [], message


@pytest.mark.parametrize(
    ("broken", "words", "mended"),
    [
        (version_1_0([0, 2], [1, 3]), "this server has ranks 0, 2", version_1_0([2, 3], [1, 0])),
        (version_2_0([0, 2], [1, 3]), "this server has ranks 0, 2", A5),
        (lab([0, 2], [1, 3]), "this server has ranks 0, 2", LAB),
        (version_1_2([0, 2], [1]), "this super pod has ranks 0, 1, 4, 5", version_1_2([2, 1], [0])),
        (version_2_0([0, 1], [2]), "same number of cards", A5),
        (cloud(2, 1), "same number of cards", CLOUD),
        (lab([0, 1], [2]), "same number of cards", LAB),
        (lab(range(3)), "this server has 3 cards", lab(range(4))),
        (edit(lab(range(16)), f"{INSTANCE}.devices[0].device_id", "16"), "at most 7", lab(range(16))),
        (edit(TWO, f"{CARD}.device_ip", ABSENT), "or the server's host_ip", HOST_FOR_CARD),
    ],
    ids=case_name,
)
def test_rules_that_span_several_fields(broken, words, mended):
    report = inspect(broken)
    assert report.table is not None and words in report.warnings[0]
    report = inspect(mended)
    assert report.errors + report.warnings == []


@pytest.mark.slow
def test_version_2_0_has_at_most_65536_ranks():
    ranks = [{"rank_id": r, "local_id": 0, "device_id": 0, "level_list": [level(0, str(r))]} for r in range(65537)]
    (warning,) = inspect({"version": "2.0", "rank_count": len(ranks), "rank_list": ranks}).warnings
    assert "at most 65536" in warning


@pytest.mark.parametrize(
    "table",
    [
        edit(ONE, f"{CARD}.device_ip", ABSENT, f"{SECOND_CARD}.device_ip", ""),
        edit(ONE, f"{CARD}.device_ip", "127.1.1.1,127.1.1.2"),
        edit(ONE, f"{CARD}.device_ip", "::1", f"{SECOND_CARD}.device_ip", "::ffff:127.0.0.2"),
        edit(ONE, f"{SERVER}.host_ip", "::1"),
        edit(ONE, f"{SERVER}.server_id", "x" * 64),
        edit(ONE, f"{SERVER}.host_nic_ip", "reserve", f"{SERVER}.container_ip", "x", "$.unknown", [1, None]),
        edit(ONE, f"{CARD}.device_port", "65535", f"{SECOND_CARD}.device_port", "65535"),
        edit(TWO, f"{CARD}.host_port", "1", "$.server_list[1].device[0].host_port", "1"),
        edit(POD, f"{CARD}.backup_device_ip", "127.1.0.2", f"{CARD}.backup_device_port", "16667"),
        edit(POD, f"{CARD}.device_ip", ABSENT),
        edit(POD, "$.server_count", ABSENT, "$.super_pod_list", ABSENT),
        edit(PODS, "$.server_list[1].device[0].super_device_id", "0"),
        edit(A5, "$.status", "completed", f"{RANK}.local_id", 64, f"{RANK}.device_id", 64, f"{RANK}.host_port", 80),
        edit(A5, f"{RANK}.level_list", [level(layer, "box0", [address()] * 24) for layer in range(8)]),
        edit(A5, f"{UPPER_LEVEL}.net_layer", 3, f"{UPPER_LEVEL}.net_type", "TOPO_FILE_DESC", f"{LEVEL}.net_attr", ""),
        edit(A5, f"{ADDRESS}.addr_type", "EID", f"{ADDRESS}.addr", "0" * 32, f"{ADDRESS}.plane_id", "a"),
        edit(
            cloud(1, 1),
            f"{GROUP}.instance_list[1].server_id",
            "box0",
            f"{GROUP}.instance_list[1].devices[0].device_id",
            "7",
        ),
        edit(LAB, "$.board_id", ABSENT, "$.para_plane_nic_num", ABSENT, "$.para_plane_nic_name", ABSENT),
        *[lab(range(cards)) for cards in (1, 2, 4, 8, 16)],
    ],
)
def test_what_the_rules_allow_is_valid(table):
    report = inspect(table)
    assert report.errors + report.warnings + report.notes == []


@pytest.mark.parametrize(
    ("table", "refusing", "words"),
    [
        (version_1_0([0, 1], [2]), ["910", "300I Duo"], "same number of cards"),
        (edit(ONE, f"{CARD}.device_id", "8"), ["910"], "at most 7"),
        (HOST_FOR_CARD, ["A2"], "several servers needs it"),
    ],
    ids=case_name,
)
def test_rules_that_only_some_chips_have(table, refusing, words):
    report = inspect(table)
    assert (report.warnings, report.chips) == ([], [chip for chip in ALL_FOR_1_0 if chip not in refusing])
    assert words in report.notes[0]
    for chip in ALL_FOR_1_0:
        report = inspect(table, chip)
        assert (words in str(report.warnings), report.chips) == ((True, []) if chip in refusing else (False, [chip]))


@pytest.mark.parametrize(
    ("key", "words"),
    [("prefill_device_list", "vllm-ascend"), ("server_group_list", "ClusterD"), ("peer_list", "topology file")],
)
def test_tables_that_are_not_for_hccl(key, words):
    assert words in inspect(TWO | {key: []}).errors[0]


def test_a_missing_key_is_not_taken_for_a_misspelling_of_a_right_one():
    assert "it has" not in inspect(edit(TWO, f"{CARD}.device_ip", ABSENT)).warnings[0]
    assert "it has 'rank-id'" in inspect(edit(ONE, CARD, {"rank-id": "0"})).errors[0]
