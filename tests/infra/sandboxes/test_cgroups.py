"""Where control groups of version 2 are made, on folders laid out as the kernel's documentation describes them."""

import time

from megaflow.infra.sandboxes.cgroups import Cgroup, Cgroups


def lay_out(tmp_path, controllers):
    for folder, names in controllers.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "cgroup.subtree_control").write_text(names)
        (tmp_path / folder / "cgroup.procs").touch()
    (tmp_path / "membership").write_text(f"0::/{folder}\n")
    return Cgroups.find(tmp_path, tmp_path / "membership")


def test_a_sandboxs_group_is_made_beside_our_own_with_its_limits(tmp_path):
    cgroups = lay_out(tmp_path, {"": "cpu memory", "app.slice": "cpu memory pids", "app.slice/shell.scope": ""})
    cgroup = Cgroup(cgroups)
    cgroup.create(memory_mb=64, cpus=0.5)
    [entrance] = cgroup.entrances
    assert (entrance.name, entrance.parent.parent) == ("cgroup.procs", tmp_path / "app.slice")
    limits = {path.name: path.read_text() for path in entrance.parent.iterdir()}
    assert limits == {"memory.max": str(2**26), "memory.swap.max": "0", "cpu.max": "50000"}


def test_a_process_has_one_group_so_a_controller_that_only_a_higher_one_has_is_not_used(tmp_path):
    cgroups = lay_out(tmp_path, {"": "cpu memory", "app.slice": "memory", "app.slice/shell.scope": ""})
    assert cgroups.parents == {"memory": tmp_path / "app.slice"}


def test_only_old_groups_of_ours_are_removed(tmp_path):
    kept = {f"megaflow-{int(time.time())}-a", "megaflow-host-b", "other-1-c"}
    for name in (*kept, "megaflow-1-d"):
        (tmp_path / name).mkdir()
    Cgroups({"memory": tmp_path}).remove_stale()
    assert {path.name for path in tmp_path.iterdir()} == kept
