"""The viewer with a netron whose page has changed."""

import importlib.metadata
import importlib.resources
import re

import pytest

from graphsdk import ConfigError
from graphsdk.cli.viewer import Viewer


def test_a_page_that_cannot_be_given_the_graph_is_an_error(tmp_path, monkeypatch):
    page = (importlib.resources.files("netron") / "index.html").read_text("utf-8")
    (tmp_path / "index.html").write_text(re.sub(r'<meta name="version" [^>]*>', "", page), "utf-8")
    monkeypatch.setattr(importlib.resources, "files", lambda package: tmp_path)
    with pytest.raises(ConfigError, match=f"netron {importlib.metadata.version('netron')} .* install"):
        Viewer(b"", "model", port=0)
