"""Downloads, from a server of the test's own on loopback."""

import hashlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pooch
import pytest

from voxbook import InputError
from voxbook.io import samples as module
from voxbook.io.samples import download_samples, find_sample_directory


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.delenv("VOXBOOK_DATA", raising=False)
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
    (tmp_path / "served").write_bytes(b"voxels")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}/served"
        (tmp_path / "list.txt").write_text(f"head/t1.mha sha256:{hashlib.sha256(b'voxels').hexdigest()} {address}\n")
        yield tmp_path / "list.txt"
        server.shutdown()


def test_samples_are_downloaded_only_on_request(registry):
    assert find_sample_directory(registry) is None
    download_samples(registry)
    assert (find_sample_directory(registry) / "head/t1.mha").read_bytes() == b"voxels"


def test_download_with_wrong_hash_is_discarded(registry, tmp_path):
    (tmp_path / "served").write_bytes(b"others")
    with pytest.raises(InputError, match="could not download head/t1"):
        download_samples(registry)
    assert find_sample_directory(registry) is None


def test_existing_file_is_not_replaced(registry, tmp_path, monkeypatch):
    existing = tmp_path / "mine/head/t1.mha"
    existing.parent.mkdir(parents=True)
    existing.write_bytes(b"mine")
    monkeypatch.setenv("VOXBOOK_DATA", str(tmp_path / "mine"))
    with pytest.raises(InputError, match="not the published file"):
        download_samples(registry)
    assert existing.read_bytes() == b"mine"


def test_registry_has_the_hashes_of_the_sample_data(samples):
    for name, expected_hash in module._create_store(module._REGISTRY).registry.items():
        assert f"sha256:{pooch.file_hash(str(samples / name))}" == expected_hash


def test_failed_download_does_not_stop_the_others(registry, tmp_path):
    line = registry.read_text()
    registry.write_text(line.replace("head/t1", "head/a").replace("served", "absent") + line)
    with pytest.raises(InputError, match="1 of 2 files failed"):
        download_samples(registry)
    assert (tmp_path / "cache/head/t1.mha").read_bytes() == b"voxels"
