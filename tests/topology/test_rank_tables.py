import html
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, ROOT

from graphsdk import ConfigError
from graphsdk.cli import main
from graphsdk.topology import inspect_table
from graphsdk.topology.place import find_place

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
    assert device.startswith('$.server_list[0].device[2].device_id is "1": device 1 appears twice')
    assert twice.startswith('$.server_list[0].device[1].rank_id is "0": rank 0 appears twice')
    assert outside.endswith("rank 3 is out of range; number the 3 ranks 0 to 2, each once (missing: ranks 1, 2)")


@pytest.mark.parametrize(
    ("name", "version", "chips"),
    [
        ("two-servers.json", "1.0", ["910", "300I Duo", "A2", "A3"]),
        ("three-faults.json", "1.0", ["910", "300I Duo", "A2", "A3"]),
        ("super-pod.json", "1.2", ["A3"]),
        ("a5.json", "2.0", ["A5"]),
        ("legacy-cloud.json", "legacy cloud", ["910"]),
        ("legacy-lab.json", "legacy lab", ["910"]),
    ],
)
def test_the_version_and_its_chips_are_printed(capsys, name, version, chips):
    report = check(capsys, TABLES / name)[1]
    assert (report["version"], report["chips"]) == (version, chips)
    main(["rank-table", "check", str(TABLES / name)])
    assert f"version {version}; chips that take it: {', '.join(chips)}\n" in capsys.readouterr().out


def test_a_table_for_another_generation_of_chips(capsys):
    status, report = check(capsys, TABLES / "two-servers.json", "--strict", "--chip", "A5")
    assert (status, report["warnings"]) == (1, ["the chip A5 takes no table of version 1.0; use one of version 2.0"])
    assert check(capsys, TABLES / "a5.json", "--strict", "--chip", "A5")[0] == 0


def cloud_table(pods):
    """`pods` maps each pod's name to its server and its cards."""
    addresses = (f"127.1.0.{number}" for number in range(1, 255))
    instances = [
        {
            "pod_name": name,
            "server_id": server,
            "devices": [{"device_id": str(device), "device_ip": next(addresses)} for device in devices],
        }
        for name, (server, devices) in pods.items()
    ]
    groups = [
        {"group_name": "", "instance_count": "1", "device_count": str(len(pod["devices"])), "instance_list": [pod]}
        for pod in instances
    ]
    Path("t.json").write_text(json.dumps({"status": "completed", "group_count": str(len(pods)), "group_list": groups}))
    return inspect_table("t.json")


def test_cloud_ranks_go_by_server_id_as_text_and_then_by_device():
    report = cloud_table({"job-0": ("127.0.0.9", [5, 1]), "job-1": ("127.0.0.10", [7]), "job-2": ("127.0.0.10", [2])})
    assert report.table.cards == (("127.0.0.10", 2), ("127.0.0.10", 7), ("127.0.0.9", 1), ("127.0.0.9", 5))
    assert report.warnings == []
    (note,) = report.notes
    assert 'rank 0 is in pod "job-2"' in note and "ModelArts" in note and 'puts it in "job-0"' in note


@pytest.mark.parametrize("names", [("job-10", "job-9"), ("first", "second")])
def test_modelarts_is_not_named_where_it_has_the_same_order_or_none(names):
    assert cloud_table({names[0]: ("b", [0]), names[1]: ("a", [0])}).notes == []


def escaped_once(text):
    return json.dumps(text)[1:-1]


@pytest.mark.parametrize(
    "paste",
    [
        escaped_once,
        json.dumps,
        lambda text: escaped_once(json.dumps(json.loads(text))),
        lambda text: escaped_once(escaped_once(text.replace("\n", "\r\n").replace("  ", "\t"))),
        lambda text: text.replace('"', '\\"'),
        lambda text: "hccl.json: '" + escaped_once(text) + "'",
        lambda text: '"' + text.replace('"', '""') + '"',
        html.escape,
    ],
)
def test_escaped_quotes_are_named_and_the_remedy_works(paste):
    text = paste((TABLES / "two-servers.json").read_text())
    Path("t.json").write_text(text)
    (error,) = inspect_table("t.json").errors
    assert "escaped quotes" in error and "keep only the table, from its { to its }" in error

    text = text[text.index("{") : text.rindex("}") + 1].replace(re.search(r'replace each (\S+) with "', error)[1], '"')
    for escape in re.findall(r"remove each (\\+\w)", error):
        text = text.replace(escape, "")
    Path("t.json").write_text(text)
    report = inspect_table("t.json")
    assert (report.table.digest, report.warnings) == (inspect_table(TABLES / "two-servers.json").table.digest, [])


def test_a_table_inside_another_document_is_named():
    Path("t.json").write_text(json.dumps({"data": {"hccl.json": (TABLES / "a5.json").read_text()}}))
    assert "escaped quotes" in inspect_table("t.json").errors[0]


# In quadratic time, each case of the next two tests would outlast the time-out many times over.
@pytest.mark.parametrize("piece", ['\\"', "\\", '"\\', ", ", "/*", '""', "\\n"])
def test_long_runs_of_punctuation_are_refused_in_linear_time(piece):
    Path("t.json").write_text('{"' + piece * 300_000)
    assert "not JSON" in inspect_table("t.json").errors[0]


@pytest.mark.slow
def test_the_largest_world_is_checked_in_linear_time(capsys):
    hosts = ",".join(f"127.1.{at // 256}.{at % 256}" for at in range(65536))
    assert main(["rank-table", "new", "--devices", "0", "--hosts", hosts]) == 0
    text = capsys.readouterr().out
    Path("t.json").write_text(text)
    assert main(["rank-table", "check", "t.json", "--strict"]) == 0
    assert "is valid: world size 65536" in capsys.readouterr().out

    Path("t.json").write_text(escaped_once(text))
    assert "escaped quotes" in inspect_table("t.json").errors[0]
    Path("t.json").write_text(re.sub(r'"rank_id": "\d+"', '"rank_id": "0"', text))
    assert len(inspect_table("t.json").errors) == 65535


def test_the_command_that_a_broken_file_suggests_works(capsys):
    Path("t.json").write_text("{")
    assert main(re.search(r"`graphsdk (.*)`", inspect_table("t.json").errors[0])[1].split()) == 0
    Path("t.json").write_text(capsys.readouterr().out)
    assert check(capsys, "t.json", "--strict")[0] == 0


def test_json_that_only_python_takes_and_a_wrong_suffix_are_warnings():
    Path("t.txt").write_text((TABLES / "a5.json").read_text().replace("{", '{"load": NaN,', 1))
    constant, suffix = inspect_table("t.txt").warnings
    assert "NaN, which strict JSON does not allow" in constant and "end in .json" in suffix


def test_the_remedies_for_a_rank_that_is_started_by_hand_work(monkeypatch):
    options = {"ge.exec.rankTableFile": TABLES / "two-servers.json", "ge.exec.rankId": 2}
    with pytest.raises(ConfigError, match="pass local=True.* set GRAPHSDK_SERVER_ID to 'box_b', or set MASTER_ADDR"):
        find_place(options, local=False)
    assert find_place(options, local=True).neighbours == [0, 1, 2, 3]
    for variable, value in (("GRAPHSDK_SERVER_ID", "box_b"), ("MASTER_ADDR", "127.0.0.2")):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert find_place(options, local=False).neighbours == [2, 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"ge.exec.rankId": 2}, "has ranks 0 to 1"), ({"ge.exec.rankId": 1, "ge.exec.deviceId": 1}, "set it to 7")],
)
def test_a_process_must_match_its_entry(options, words):
    with pytest.raises(ConfigError, match=words):
        find_place({"ge.exec.rankTableFile": TABLES / "label-only.json"} | options, local=False)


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
        ("[" * 100000, "nested too deeply"),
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


@given(
    st.sampled_from(["super-pod.json", "a5.json", "legacy-cloud.json", "legacy-lab.json"]),
    st.randoms(use_true_random=False),
)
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
