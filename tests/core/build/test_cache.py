import errno
import os
import subprocess
import sys

import pytest
from processes import eventually, script

from polyfuse import PolyfuseWarning
from polyfuse.core.build.cache import Cache, key_of

KEY = key_of("winner")


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_records_and_blobs_come_back_in_another_instance(tmp_path):
    Cache(tmp_path).put(KEY, {"block": [1, 2]})
    name = Cache(tmp_path).put_blob(b"code")
    assert Cache(tmp_path).get(KEY) == {"block": [1, 2]}
    assert Cache(tmp_path).get_blob(name) == b"code"
    assert Cache(tmp_path).get(key_of("other")) is None


def test_keys_tell_apart_what_joins_to_the_same_text():
    keys = [key_of("ab", "c"), key_of("a", "bc"), key_of(b'"ab"', "c"), key_of(["ab", "c"])]
    assert len(set(keys)) == 4
    assert key_of({"a": 1, "b": 2}) == key_of({"b": 2, "a": 1})


def test_format_1_is_still_read(tmp_path):
    key = "1bc9a5770d5f5bc528de3ab683c44cd2b8be934366386ab490117468b78828f4"
    path = tmp_path / "polyfuse-v1" / key[:2] / key[2:]
    path.parent.parent.mkdir(mode=0o700)
    path.parent.mkdir()
    checksum = "f072e2fd9b26d7d05d701c5a89025a50e0b946baf579eb0062a6370ec603968f"
    path.write_bytes(bytes.fromhex(checksum) + b"[1, 2]")
    assert Cache(tmp_path).get(KEY) == [1, 2]


def test_an_entry_cut_or_altered_anywhere_is_a_miss_and_is_written_again(tmp_path):
    cache = Cache(tmp_path)
    name = cache.put_blob(b"machine code")
    (path,) = files(tmp_path)
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]:
            path.write_bytes(damaged)
            assert cache.get_blob(name) is None
    cache.put_blob(b"machine code")
    assert cache.get_blob(name) == b"machine code"


def test_an_entry_under_anothers_name_is_a_miss(tmp_path):
    cache = Cache(tmp_path)
    cache.put(KEY, 1)
    cache.put(key_of("other"), 2)
    first, second = files(tmp_path)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert cache.get(KEY) is None


def test_only_the_user_can_read_it(tmp_path):
    Cache(tmp_path).put(KEY, 1)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0, 0]


def test_a_folder_that_others_can_write_is_not_trusted(tmp_path):
    Cache(tmp_path).put(KEY, 1)
    (tmp_path / "polyfuse-v1").chmod(0o777)
    with pytest.warns(PolyfuseWarning, match="other users"):
        assert Cache(tmp_path).get(KEY) is None


def test_a_folder_that_cannot_be_made_gives_a_warning(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache")
    with pytest.warns(PolyfuseWarning, match="not being saved"):
        cache.put(KEY, 1)
    assert cache.get(KEY) is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_still_serves_what_it_has(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    cache = Cache(tmp_path)
    cache.put(KEY, 1)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(PolyfuseWarning, match=os.strerror(code)):
        cache.put(KEY, 2)
    assert cache.get(KEY) == 1
    assert len(files(tmp_path)) == 1


def test_what_was_used_longest_ago_goes_first(tmp_path):
    cache = Cache(tmp_path, limit=256 * 2 * 4096)
    used, unused, new = (f"00{n:062}" for n in range(3))
    cache.put(used, 1)
    cache.put(unused, 2)
    for path in files(tmp_path):
        os.utime(path, (0, 0))
    cache.get(used)
    cache.put(new, 3)
    assert [cache.get(key) for key in (used, unused, new)] == [1, None, 3]


def test_it_stays_within_its_limit(tmp_path):
    cache = Cache(tmp_path, limit=256 * 4096)
    for n in range(600):
        cache.put(key_of(n), n)
    assert 0 < cache.usage().bytes <= cache.limit


def test_clearing_spares_the_files_of_other_programs(tmp_path):
    (tmp_path / "inductor.so").touch()
    cache = Cache(tmp_path)
    cache.put(KEY, 1)
    cache.clear()
    assert files(tmp_path) == [tmp_path / "inductor.so"]
    cache.put(KEY, 2)
    assert cache.get(KEY) == 2


def test_eight_writers_and_their_deaths_never_show_half_an_entry(tmp_path):
    writer = script(
        tmp_path,
        f"""
        import sys
        from polyfuse.core.build.cache import Cache
        for _ in range(10_000):
            Cache({str(tmp_path)!r}).put({KEY!r}, sys.argv[1] * 100_000)
        """,
    )
    cache, whole = Cache(tmp_path), [str(n) * 100_000 for n in range(8)]
    writers = [subprocess.Popen([sys.executable, writer, str(n)]) for n in range(8)]
    try:
        eventually(lambda: cache.get(KEY))
        assert all(cache.get(KEY) in whole for _ in range(50))
    finally:
        for process in writers:
            process.kill()
            process.wait()
    assert cache.get(KEY) in whole
