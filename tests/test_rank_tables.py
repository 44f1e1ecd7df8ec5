import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, ROOT

from graphsdk.cli import main
from graphsdk.topology import inspect_table

TABLES = DATA / "rank_tables"
EXPECTED = json.loads((TABLES / "expected.json").read_text())["tables"]


def check(capsys, path, *flags):
    status = main(["rank-table", "check", str(path), "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


def edited(name, path, value):
    table = place = json.loads((TABLES / name).read_text())
    *way, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    for key in way:
        place = place[key]
    place.pop(last) if value is None else place.__setitem__(last, value)
    Path("t.json").write_text(json.dumps(table))
    return inspect_table("t.json")


@pytest.mark.parametrize("name", EXPECTED)
def test_known_tables(capsys, name):
    expected, (status, report) = EXPECTED[name], check(capsys, TABLES / name)
    assert status == bool(report["errors"]) == (expected["result"] == "error")
    assert check(capsys, TABLES / name, "--strict")[0] == (expected["result"] != "ok")
    if not status:
        facts = expected["servers"], expected["devices"], len(expected["devices"])
        assert (report["servers"], report["devices"], report["world_size"]) == facts
    if name != "three-faults.json":
        assert all(word in str(report["errors"] + report["warnings"]) for word in expected.get("names", ()))


def test_all_faults_are_listed_at_once_with_path_value_and_remedy():
    device, twice, outside = inspect_table(TABLES / "three-faults.json").errors
    assert device.startswith('$.server_list[0].device[2].device_id is "1": device 1 stands twice')
    assert twice.startswith('$.server_list[0].device[1].rank_id is "0": rank 0 stands twice')
    assert outside.endswith("rank 3 is out of range; number the 3 ranks 0 to 2, each once (missing: ranks 1, 2)")


@pytest.mark.parametrize(
    ("name", "path", "value", "kind", "words"),
    [
        ("two-servers.json", "server_count", None, "warnings", "server_count is missing"),
        ("two-servers.json", "status", None, "warnings", "status is missing"),
        ("two-servers.json", "status", "Completed ", "warnings", 'write "completed"'),
        ("two-servers.json", "version", 1.0, "warnings", '"1.0"'),
        ("two-servers.json", "version", None, "warnings", '"1.0"'),
        ("two-servers.json", "server_list.1.device.0.device_ip", "127.1.0.1", "warnings", "has the same"),
        ("two-servers.json", "server_list.1.device.0.device_ip", "::1", "warnings", "mixes IPv4 and IPv6"),
        ("two-servers.json", "server_list.0.host_ip", "reserve", "warnings", "not an IP address"),
        ("two-servers.json", "server_list.0.device.0.device_port", "0", "warnings", "1 to 65535"),
        ("two-servers.json", "server_count", "3", "errors", "lists 2 servers"),
        ("two-servers.json", "version", "1.1", "errors", "graphsdk reads"),
        ("two-servers.json", "server_list.1.server_id", "box_a", "errors", "give each server its own"),
        ("two-servers.json", "server_list.1.device", [], "errors", "at least one card"),
        ("two-servers.json", "server_list.0.device.0.rank_id", "-1", "errors", "whole number"),
        ("two-servers.json", "server_list.0.device.0.rank_id", True, "errors", "whole number"),
        ("two-servers.json", "server_list.0.device.0.device_id", None, "errors", "device_id is missing"),
        ("two-servers.json", "prefill_device_list", [], "errors", "vllm-ascend"),
        ("two-servers.json", "server_group_list", [], "errors", "ClusterD"),
        ("a5.json", "peer_list", [], "errors", "topology file"),
        ("a5.json", "rank_list.0.rank_id", "0", "warnings", "wants a number"),
        ("a5.json", "rank_count", 3, "errors", "lists 2 ranks"),
        ("super-pod.json", "super_pod_list.0.server_list.1.server_id", "box_c", "errors", "no such server"),
        ("super-pod.json", "server_list.1.device.0.super_device_id", "0", "warnings", "has the same"),
        ("legacy-cloud.json", "group_list.0.device_count", "8", "errors", "lists 2 cards"),
    ],
)
def test_edits(name, path, value, kind, words):
    report = edited(name, path, value)
    assert words in "\n".join(getattr(report, kind))
    assert (report.table is None) == (kind == "errors")


def test_legacy_lab_tables_give_each_instance_its_rank():
    instances = [{"rank_id": r, "server_id": "box", "devices": [{"device_id": d}]} for r, d in ("14", "06")]
    group = {"group_name": "", "instance_count": "2", "device_num": "2", "server_num": "1", "instance_list": instances}
    table = {"status": "completed", "deploy_mode": "lab", "group_count": "1", "group_list": [group]}
    Path("t.json").write_text(json.dumps(table))
    report = inspect_table("t.json")
    assert ([card.device_id for card in report.table.cards], report.warnings) == ([6, 4], [])


@pytest.mark.parametrize(
    ("resave", "is_strict"),
    [
        (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), True),
        (lambda text: json.dumps(json.loads(text), sort_keys=True).encode(), True),
        (lambda text: text.encode("utf-16"), False),
        (lambda text: text.encode("utf-16-be"), False),
        (lambda text: text.replace("{", '{ // 服务器 "', 1).encode("gbk"), False),
        (lambda text: text.replace("[", "[ /* a\n] */", 1).replace("\n", "\r").encode(), False),
        (lambda text: text.replace("  ", "\u00a0").encode(), False),
    ],
)
def test_tables_as_people_save_them(resave, is_strict):
    Path("排名 täble.json").write_bytes(resave((TABLES / "two-servers.json").read_text()))
    report = inspect_table("排名 täble.json")
    assert report.table.digest == inspect_table(TABLES / "two-servers.json").table.digest
    assert (report.warnings == []) == is_strict


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ('{"version": "1.0", "server_list": [', "cut short"),
        ("{'version': '1.0'}", "line 1, column 2"),
        ("[1]", "is it the right file"),
        ("[" * 100000, "nests too deep"),
        (
            '{"server_list": [{"server_id": "a", "device": [{"device_id": "0", "rank_id": "1", "rank_id": "0"}]}]}',
            "twice",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_files_that_are_no_table(text, words):
    Path("t.json").write_text(text)
    assert words in inspect_table("t.json").errors[0]


@given(st.sampled_from(["super-pod.json", "a5.json", "legacy-cloud.json"]), st.randoms(use_true_random=False))
def test_any_value_anywhere_gives_a_table_or_an_error(name, random):
    place, path = json.loads((TABLES / name).read_text()), []
    while isinstance(place, dict | list) and (not path or random.random() < 0.9):
        path.append(random.choice(list(place) if isinstance(place, dict) else range(len(place))))
        place = place[path[-1]]
    report = edited(
        name, ".".join(map(str, path)), random.choice([None, [], {}, [[]], [{}], "", "x", -1, 1.5, True, 10**30])
    )
    assert (report.table is None) == bool(report.errors)


@pytest.mark.parametrize(
    ("flags", "devices"),
    [(["--devices", "4,5"], [4, 5]), (["--devices", "0-1", "--hosts", "127.0.0.2,127.0.0.3"], [0, 1] * 2)],
)
def test_new_tables_are_strictly_valid(capsys, flags, devices):
    assert main(["rank-table", "new", *flags]) == 0
    Path("t.json").write_text(capsys.readouterr().out)
    status, report = check(capsys, "t.json", "--strict")
    assert (status, report["devices"]) == (0, devices)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_shipped_tables_are_strictly_valid(capsys, size):
    status, report = check(capsys, ROOT / "rank_tables" / "a2" / f"rank_table_{size}p.json", "--strict")
    assert (status, report["world_size"]) == (0, size)
