"""Downloads, against a server on loopback that speaks as much of the hub's protocol as they need."""

import concurrent.futures
import hashlib
import http.server
import json
import shutil
import socket
import sys
import threading
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import GRAPHSDK, run, write_table
from tiny_models import edit_json

import graphsdk as gs
from graphsdk.cli import main

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.commits, self.branches, self.requests = {}, {}, []
        self.next_main = None  # The branch moves here as soon as somebody has asked where it is.

    def commit(self, name, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[name] = {str(path.relative_to(folder)): path.read_bytes() for path in files}

    def run(self, *command, **variables):
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": "cache", "NO_PROXY": "127.0.0.1"}
        return run(*command, **own, **variables)

    def downloads(self):
        return {path.split("/", 5)[5] for path, _ in self.requests if "/resolve/" in path}


class HubRequest(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append((path, self.headers["User-Agent"]))
        action, revision, file = [*path.partition(f"{NAME}/")[2].split("/", 2), "", ""][:3]
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            hub.branches["main"] = hub.next_main or hub.branches["main"]
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            self.answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode(), {})
        elif action == "tree":
            files = hub.commits[commit].items()
            entries = [{"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files]
            self.answer(200, json.dumps(entries).encode(), {})
        else:
            data = hub.commits[commit][file]
            self.answer(200, data, {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'})

    do_HEAD = do_GET

    def answer(self, status, data, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def commit_twice(hub, folder):
    """The folder stays as the old commit is. The new one has other weights, and main points to it."""
    newer = Path(shutil.copytree(folder, "newer"))
    for path in newer.rglob("model.safetensors"):
        safetensors.numpy.save_file({key: -x for key, x in safetensors.numpy.load_file(path).items()}, path)
    hub.commit(OLD, folder)
    hub.commit(NEW, newer)
    hub.branches |= {"main": NEW, "v1": OLD}


def with_modules(bert):
    """The transformer in a subfolder, CLS pooling and a dense layer; and files that nobody needs."""
    folder = Path("sentences")
    kinds = ["Transformer", "Pooling", "Dense"]
    shutil.copytree(bert, folder / "Transformer")
    for name in ("Pooling", "Dense"):
        (folder / name).mkdir()
    entries = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(entries))
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "dog "}, default_prompt_name="query")
    edit_json(folder / "Pooling" / "config.json", pooling_mode="cls")
    edit_json(folder / "Dense" / "config.json", in_features=128, out_features=4, bias=False)
    safetensors.numpy.save_file({"linear.weight": np.eye(4, 128, dtype=np.float32)}, folder / "Dense/model.safetensors")
    for name in ("README.md", "Transformer/pytorch_model.bin"):
        (folder / name).write_text("not needed")
    return folder


def build(hub, *, before="", **variables):
    """Build the model in a new process, and save it as built/g.pbtxt."""
    script = f"{before}\nimport graphsdk as gs\ngs.models.build_graph({NAME!r}).save('built/g.pbtxt')"
    shutil.rmtree("built", ignore_errors=True)
    result = hub.run(sys.executable, "-c", script, **variables)
    assert result.returncode == 0, result.stderr
    return result


def assert_built_from(folder):
    feeds = {"tokens": [[5, 6, 7]], "mask": [[1, 1, 1]]}
    got, want = (gs.simulate(graph, feeds)[0][0] for graph in (gs.load("built/g.pbtxt"), gs.models.build_graph(folder)))
    np.testing.assert_array_equal(got, want)


def test_all_files_come_from_one_commit_and_nothing_else_is_sent(hub, copy_of):
    folder = with_modules(copy_of("bert"))
    commit_twice(hub, folder)
    hub.branches["main"], hub.next_main = OLD, NEW
    assert "Warning" not in build(hub, before="import huggingface_hub.constants").stderr
    assert hub.branches["main"] == NEW
    assert_built_from(folder)
    assert hub.downloads() == set(hub.commits[OLD]) - {"README.md", "Transformer/pytorch_model.bin"}
    assert all(NAME in path and "torch" not in agent for path, agent in hub.requests)


@pytest.mark.slow
def test_a_graph_without_weights_downloads_only_the_config(hub, tiny):
    hub.commit(OLD, tiny("llama"))
    hub.branches["main"] = OLD
    result = hub.run(sys.executable, "-c", f"import graphsdk as gs; gs.models.build_graph({NAME!r}, weights=False)")
    assert result.returncode == 0, result.stderr
    assert hub.downloads() == {"config.json"}


@pytest.mark.slow
def test_a_cache_serves_without_a_network_and_one_that_lacks_files_is_warned_of(hub, copy_of):
    folder = copy_of("bert")
    edit_json(folder / "special_tokens_map.json", cls_token="[CLS]")
    hub.commit(OLD, folder)
    hub.branches["main"] = OLD
    build(hub)
    hub.requests.clear()
    assert "Warning" not in build(hub, HF_HUB_OFFLINE="1").stderr
    next(Path("cache").rglob("special_tokens_map.json")).unlink()
    assert "the cache lacks some of its settings files" in build(hub, HF_HUB_OFFLINE="1").stderr
    assert_built_from(folder)
    assert hub.requests == []


@pytest.mark.slow
def test_embed_takes_a_revision(hub, copy_of):
    folder = with_modules(copy_of("bert"))
    commit_twice(hub, folder)
    result = hub.run(*GRAPHSDK, "embed", NAME, "the fox", "--revision", "v1", "--json")
    np.testing.assert_allclose(json.loads(result.stdout)["embeddings"], gs.models.embed(folder, ["the fox"]), atol=1e-5)
    result = hub.run(*GRAPHSDK, "embed", NAME, "the fox", "--revision", "v2")
    assert result.returncode == 1 and "some/model at revision v2: the model has no such branch" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_generate_takes_a_revision_with_a_stale_index_or_with_shards(hub, copy_of, capsys, name):
    folder = copy_of(name)
    if name == "llama":
        edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": "gone.safetensors"})
    commit_twice(hub, folder)
    flags = ["--prompt", "hi", "--max-new-tokens", "5"]
    assert main(["generate", "model", *flags]) == 0
    assert hub.run(*GRAPHSDK, "generate", NAME, "--revision", OLD, *flags).stdout == capsys.readouterr().out


@pytest.mark.slow
def test_servers_with_different_commits_refuse_to_generate_together(hub, copy_of):
    commit_twice(hub, copy_of("llama"))
    table = write_table({"box_a": [0], "box_b": [0]})
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}

    def generate(server, revision):
        flags = ["--prompt", "hi", "--revision", revision, "--rank-table", table, "--server-id", server]
        return hub.run(*GRAPHSDK, "generate", NAME, *flags, **meeting)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(generate, ["box_a", "box_b"], [OLD, NEW]))
    assert [result.returncode for result in results] == [1, 1]
    for result in results:
        assert "different commits of the model" in result.stderr


def test_a_revision_needs_a_name_on_the_hub(copy_of, capsys):
    folder = copy_of("bert")
    for path in (folder, folder / "model.safetensors"):
        with pytest.raises(gs.ConfigError, match="is a local path, which has no revisions"):
            gs.models.build_graph(path, revision="main")
    for revision in ("", 5):
        with pytest.raises(gs.ConfigError, match="the revision must be"):
            gs.models.embed(NAME, ["a"], revision=revision)
    assert main(["generate", "model", "--prompt", "a", "--revision", "main"]) == 1
    assert "has no revisions" in capsys.readouterr().err
