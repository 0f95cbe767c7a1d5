"""Making a cache entry once, and the hashes and keys that name entries."""

import errno
import fcntl
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.stacks.cache import cache_folder, content_id, hash_of, key_of, make_once, sha256_of
from paceline.stacks.packages import content_hash


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    return cache_folder("things")


def test_of_many_who_ask_at_once_one_makes_it(folder):
    makers = []

    def make(new):
        makers.append(new.name)
        time.sleep(0.1)
        new.write_text("whole")

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: make_once(folder / "a.sif", make).read_text(), range(6))) == {"whole"}
    assert makers == ["a.sif"]
    assert not list(cache_folder("locks").iterdir())


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_attempt_leaves_nothing_and_the_next_one_works(folder, error):
    def fail(new):
        new.write_text("half")
        raise error

    with pytest.raises(error):
        make_once(folder / "a", fail)
    assert not list(folder.iterdir())
    assert make_once(folder / "a", lambda new: new.write_text("whole")).read_text() == "whole"


def test_a_maker_may_ask_for_another_entry_even_of_the_same_name(folder):
    def make(new):
        new.write_text(make_once(cache_folder("others") / "a", lambda inner: inner.write_text("inner")).read_text())

    assert make_once(folder / "a", make).read_text() == "inner"


def test_without_locks_two_makers_still_give_one_whole_folder(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def make(new):
        new.mkdir()
        (new / str(both.wait(30))).touch()

    monkeypatch.setattr(fcntl, "flock", refuse)
    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: make_once(folder / "a", make), range(2))) == {folder / "a"}
    assert list(folder.iterdir()) == [folder / "a"]
    assert len(list((folder / "a").iterdir())) == 1


def test_a_file_is_read_again_only_once_it_has_changed(folder, tmp_path, monkeypatch):
    reads, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: reads.append(file.name) or digest(file, kind))
    mine, cached = tmp_path / "libx.so", cache_folder("swap/files") / "a"
    for file in (mine, cached):
        file.write_bytes(b"old")
        assert hash_of(file) == f"sha256:{sha256_of(file)}" == f"sha256:{hashlib.sha256(b'old').hexdigest()}"
    before = mine.stat()
    time.sleep(0.05)
    os.link(cached, tmp_path / "link")
    mine.write_bytes(b"new")
    os.utime(mine, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sha256_of(cached) != sha256_of(mine) == hashlib.sha256(b"new").hexdigest()
    assert reads == [str(mine), str(cached), str(mine)]


def test_keys_and_ids_are_those_that_stored_runs_hold(folder):
    (folder / "lib").mkdir()
    (folder / "lib/libé.so.1").write_bytes(b"library")
    (folder / "lib/libé.so").symlink_to("libé.so.1")
    assert key_of("é", None, [1]) == "cda46b446117d606"
    assert content_id("é", None, [1]) == "sha256:af8f173d0d9dd71c55a0aae718e4f235b46ae24ecf0308410690c8ba4b2f3ce1"
    assert hash_of(folder) == "sha256:65099d42af71c3229de9abc092eb402ab97ce1f040b269d639abff4d76fe2101"
    assert content_hash(folder) == "ce328e7cffa02a49a00b9e8f47ebf0252660e40c9219964f62545df675bf301c"
    assert content_hash(folder / "lib/libé.so.1") == "c7bedc8c875e249daba19f4648425a50bb8de9c3ce72e21d0566722e374de468"
