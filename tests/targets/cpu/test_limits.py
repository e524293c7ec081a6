"""Reading what the system allows."""

import pytest

from polyfuse.targets.cpu import limits

V1 = "30 27 0:35 {root} {mount} rw,relatime shared:4 - cgroup cgroup rw,memory"
V2 = "31 27 0:42 {root} {mount} rw,relatime - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("mount", "root", "group", "files"),
    [
        (V2, "/", "0::/", {"memory.max": 4096}),
        (V2, "/", "0::/a/b", {"a/memory.max": 4096, "a/b/memory.max": "max"}),
        (V2, "/", "0::/a", {"a/memory.max": 8192, "a/memory.high": 4096, "b/memory.max": 1}),
        (V1, "/", "4:cpu,memory:/a\n0::/", {"a/memory.limit_in_bytes": 4096}),
        (V1, "/docker/1f", "4:memory:/docker/1f", {"memory.limit_in_bytes": 4096}),
    ],
)
def test_the_lowest_limit_of_the_groups_holds(tmp_path, mount, root, group, files):
    machine = limits.memory_bytes(tmp_path)
    (tmp_path / "cgroup").write_text(f"{group}\n")
    mounts = "1 0 8:1 / / rw - ext4 /dev/a rw", mount.format(root=root, mount=tmp_path / "groups")
    (tmp_path / "mountinfo").write_text("\n".join(mounts))
    assert limits.memory_bytes(tmp_path) == machine > 1 << 28
    for name, limit in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(f"{limit}\n")
    assert limits.memory_bytes(tmp_path) == 4096


@pytest.mark.parametrize(("text", "size"), [("64", 64 << 10), (" 2 M", 2 << 20), ("much", 0)])
def test_openmps_stack_size_is_read_as_openmp_does(monkeypatch, text, size):
    monkeypatch.setenv("OMP_STACKSIZE", text)
    assert limits.openmp_stack_bytes() == size
