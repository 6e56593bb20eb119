"""The disk cache under crowds, crashes, damage and other users. `portable/test_cache.py` has paths and file locks."""

import os
import pickle
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from interpreter import posix_only, run_python
from support import clouds, lazy_gauss

import kernfold as kf
from kernfold.backends.cpu import jit
from kernfold.backends.cuda import nvrtc
from kernfold.cli import main
from kernfold.runtime import cpu_launch, disk_cache, ownership
from kernfold.runtime.cuda_launch import cubin_for

root_only = pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="needs root, to act as another user")
needs_nvrtc = pytest.mark.skipif(sys.platform == "darwin", reason="NVRTC does not exist for macOS")
NOBODY = 65534
NOTHING = 'extern "C" __global__ void nothing() {}'
NO_COMPILER = "from kernfold.backends.cpu import jit; jit.compile_object = None"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KERNFOLD_CACHE_LIMIT", raising=False)
    monkeypatch.setattr(disk_cache, "_chosen_limit", None)
    return tmp_path / "cache"


def fetched(code, source="source"):
    return disk_cache.compiled(source, "tools", lambda: code)


def test_eight_processes_on_one_empty_cache(folder, tmp_path):
    code = f"""
        import os, time, everyday
        from kernfold.runtime import cpu_launch
        open(os.path.join({str(tmp_path)!r}, str(os.getpid())), "w").close()
        while sum(map(str.isdigit, os.listdir({str(tmp_path)!r}))) < 8:
            time.sleep(0.01)
        print([everyday.check_gauss(40, width).tobytes() for width in (1, 2, 3)])
    """
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(run_python, [code] * 8))
    assert len({run.stdout for run in runs}) == 1 and not any(run.stderr for run in runs)
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 3
    assert run_python(f"\n        {NO_COMPILER}{code}").stdout == runs[0].stdout


@posix_only
def test_a_process_killed_while_writing(folder):
    killed = run_python(
        """
        import resource, signal, everyday
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        everyday.check_gauss(40)
        """,
        check=False,
        PYTHONDONTWRITEBYTECODE="1",
    )
    (remains,) = folder.iterdir()
    assert (killed.returncode, remains.suffix, remains.stat().st_size) == (-signal.SIGXFSZ, ".partial", 1000)
    assert not run_python("import everyday; everyday.check_gauss(40)").stderr
    disk_cache._trim(folder, disk_cache.DEFAULT_LIMIT)
    assert remains.exists()
    os.utime(remains, (0, 0))
    disk_cache._trim(folder, disk_cache.DEFAULT_LIMIT)
    assert [path.suffix for path in folder.iterdir()] == [".kernel"]


def test_every_truncation_and_every_altered_byte_is_noticed(folder):
    fetched(b"the first code")
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    assert fetched(b"unused") == b"the first code"
    altered = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*(whole[:length] for length in range(len(whole))), *altered, whole + b"\0", bytes(len(whole))):
        entry.write_bytes(damaged)
        assert fetched(b"rebuilt") == fetched(b"unused") == b"rebuilt"


def test_real_kernels_that_were_cut_short_or_exchanged_are_rebuilt(folder):
    code = "import everyday; [everyday.check_gauss(40, width) for width in (1, 2, 3)]"
    run_python(code)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    a, b, c = before
    for path, damaged in ((a, before[b]), (b, before[a]), (c, before[c][:-100])):
        path.write_bytes(damaged)
    assert not run_python(code).stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    run_python(f"{NO_COMPILER}; {code}")


@posix_only
@pytest.mark.parametrize(
    "plant",
    [os.mkfifo if os.name == "posix" else None, lambda path: path.symlink_to("/dev/zero"), os.mkdir],
    ids=["pipe", "link", "folder"],
)
def test_an_entry_that_is_no_file_is_not_read(plant, folder):
    fetched(b"first")
    (entry,) = folder.iterdir()
    entry.unlink()
    plant(entry)
    assert fetched(b"second") == b"second"


UNUSABLE = {
    # Root may write anywhere.
    "read-only": "os.mkdir(folder, 0o555); os.geteuid() or os.seteuid(65534)",
    "cannot be made": "os.chmod(os.path.dirname(folder), 0o555); os.geteuid() or os.seteuid(65534)",
    "full": "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))",
    "a file": "open(folder, 'w').close()",
    "no home": "os.environ['KERNFOLD_CACHE_DIR'] = '~no such user/cache'",
}


@posix_only
@pytest.mark.parametrize("fault", UNUSABLE)
def test_an_unusable_folder_gives_one_warning_and_work_goes_on_in_memory(fault):
    done = run_python(f"""
        import os, resource, shutil, tempfile, everyday
        from kernfold.backends.cpu import jit
        everyday.check_gauss(40)
        os.chdir(parent := tempfile.mkdtemp())
        os.chmod(parent, 0o755)
        os.environ["KERNFOLD_CACHE_DIR"] = folder = parent + "/cache"
        {UNUSABLE[fault]}
        for _ in range(2):
            for width in (1, 2, 4):
                everyday.check_gauss(40, width)
            jit.compile_object = None
        assert not [name for _, _, names in os.walk(parent) for name in names if name != "cache"]
        os.seteuid(os.getuid())
        shutil.rmtree(parent)
    """)
    assert done.stderr.count("\n") == 1 and "Set KERNFOLD_CACHE_DIR" in done.stderr


def test_a_folder_that_is_deleted_or_cleared_meanwhile(folder, monkeypatch, caplog):
    fetched(b"first")
    kf.clear_cache()
    folder.rmdir()
    assert fetched(b"second") == fetched(b"unused") == b"second"
    rename = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (kf.clear_cache(), rename(*paths)))
    assert fetched(b"third", "another") == b"third" and not caplog.records and not list(folder.iterdir())


@pytest.mark.parametrize("change", ["features", "processor", "triple", "compiler"])
def test_another_processor_or_compiler_gets_another_entry(change, tmp_path, monkeypatch, launches):
    lazy_gauss(*clouds(3, 4)).sum(1)
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    load, target = cpu_launch._loaded.__wrapped__, cpu_launch.host_target()
    monkeypatch.setattr(jit, "compile_object", lambda *args: b"code")
    monkeypatch.setattr(jit, "load", lambda *args: [])
    load(launches[0].problem, launches[0].plan.schedule, target)
    if change == "compiler":
        monkeypatch.setattr(jit, "VERSION", "another")
    else:
        target = replace(target, **{change: "another"})
    load(launches[0].problem, launches[0].plan.schedule, target)
    assert len(list(tmp_path.iterdir())) == 2


@needs_nvrtc
def test_another_gpu_architecture_gets_another_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    cubins = [cubin_for(NOTHING, architecture) for architecture in (80, 90, 80)]
    assert cubins[0] == cubins[2] != cubins[1] and len(list(tmp_path.iterdir())) == 2


def test_the_cache_can_be_moved_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_chosen_folder", None)
    default = kf.get_cache_dir()
    kf.set_cache_dir(tmp_path)
    disk_cache.compiled("source", "toolchain", lambda: b"code")
    (tmp_path / "mine.kernel").touch()
    assert kf.get_cache_dir() == tmp_path and len([*tmp_path.iterdir()]) == 2
    kf.clear_cache()
    assert [path.name for path in tmp_path.iterdir()] == ["mine.kernel"]
    kf.set_cache_dir(None)
    assert kf.get_cache_dir() == default != tmp_path


@needs_nvrtc
def test_another_nvrtc_gets_another_entry(folder, monkeypatch):
    cubin_for(NOTHING, 90)
    monkeypatch.setattr(nvrtc, "release", lambda: (99, 1))
    cubin_for(NOTHING, 90)
    assert len(list(folder.iterdir())) == 2


@pytest.mark.skipif(cpu_launch.host_target().isa not in ("avx2", "avx512"), reason="needs two instruction sets")
def test_two_kinds_of_processor_share_a_folder(folder):
    code = "import everyday; print(everyday.check_gauss(100).tobytes())"
    firsts = {isa: run_python(code, KERNFOLD_CPU_ISA=isa).stdout for isa in ("avx2", "sse")}
    assert len(list(folder.iterdir())) == 2
    assert {isa: run_python(f"{NO_COMPILER}; {code}", KERNFOLD_CPU_ISA=isa).stdout for isa in firsts} == firsts


@posix_only
def test_it_is_private_and_holds_machine_code_alone(folder):
    run_python("""
        import os, sys, everyday
        os.umask(0)
        for _ in range(2):
            everyday.check_gauss(40)
            everyday.forget_kernels()
            sys.addaudithook(lambda event, _: event != "pickle.find_class" or os._exit(9))
    """)
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    assert entry.read_bytes()[32:36] in (b"\x7fELF", b"\xcf\xfa\xed\xfe")
    with pytest.raises(pickle.UnpicklingError):
        pickle.loads(entry.read_bytes()[32:])


EXPOSURES = [
    pytest.param(lambda path: path.chmod(0o777), id="open to all", marks=posix_only),
    pytest.param(lambda path: path.chmod(0o1777), id="sticky", marks=posix_only),
    pytest.param(lambda path: (os.chown(path, -1, NOBODY), path.chmod(0o770)), id="open to a group", marks=root_only),
    pytest.param(lambda path: os.chown(path, NOBODY, -1), id="another user's", marks=root_only),
]


@pytest.mark.parametrize("expose", EXPOSURES)
def test_nothing_is_loaded_from_a_folder_that_others_can_write(expose, folder, caplog):
    fetched(b"planted")
    expose(folder)
    assert [fetched(b"first"), fetched(b"second")] == [b"first", b"second"]
    assert len(caplog.records) == 1 and "other users can write to it" in caplog.text


@pytest.mark.parametrize("expose", EXPOSURES)
def test_an_entry_that_others_could_have_written_is_replaced(expose, folder):
    fetched(b"planted")
    expose(*folder.iterdir())
    assert fetched(b"own") == fetched(b"unused") == b"own"


@posix_only
@pytest.mark.parametrize(
    ("name", "members", "is_used"), [("me", [], True), ("me", ["me", "you"], False), ("lab", [], False)]
)
def test_a_group_may_write_only_if_it_is_the_user_s_own(name, members, is_used, folder, monkeypatch):
    fetched(b"kept")
    folder.chmod(0o775)
    pwd, grp, group = pytest.importorskip("pwd"), pytest.importorskip("grp"), folder.stat().st_gid
    monkeypatch.setattr(pwd, "getpwuid", lambda user: pwd.struct_passwd(("me", "", user, group, "", "", "")))
    monkeypatch.setattr(grp, "getgrgid", lambda group: grp.struct_group((name, "", group, members)))
    monkeypatch.setattr(ownership, "_is_own_group", ownership._is_own_group.__wrapped__)
    assert fetched(b"new") == (b"kept" if is_used else b"new")


def test_the_folder_stays_under_its_limit_and_keeps_what_is_in_use(folder, monkeypatch):
    trims, trim, sizes = [], disk_cache._trim, []
    monkeypatch.setattr(disk_cache, "_trim", lambda *args: trims.append(trim(*args)))
    kf.set_cache_limit(400_000)
    fetched(b"in use", "favourite")
    (folder / "notes.txt").write_bytes(bytes(10**6))
    for number in range(1500):
        fetched(bytes(468), str(number))
        if not number % 25:
            assert fetched(b"lost", "favourite") == b"in use"
            sizes.append(sum(path.stat().st_size for path in folder.glob("*.kernel")))
    assert 350_000 < sizes[-1] <= max(sizes) <= 400_000 and len(trims) < 500
    assert fetched(b"again", "1499") == bytes(468) and fetched(b"again", "0") == b"again"
    assert (folder / "notes.txt").exists()


def test_where_the_limit_comes_from(folder, monkeypatch):
    assert kf.get_cache_limit() == 2**30
    monkeypatch.setenv("KERNFOLD_CACHE_LIMIT", "0")
    assert fetched(b"code") == b"code" and not folder.exists()
    kf.set_cache_limit(1000)
    assert fetched(bytes(2000)) == bytes(2000) and not list(folder.iterdir())
    with pytest.raises(ValueError, match="Cannot limit the cache to -1"):
        kf.set_cache_limit(-1)
    kf.set_cache_limit(None)
    monkeypatch.setenv("KERNFOLD_CACHE_LIMIT", "2G")
    with pytest.raises(ValueError, match="KERNFOLD_CACHE_LIMIT is '2G'"):
        kf.get_cache_limit()


def test_the_command_shows_and_clears(folder, capsys, monkeypatch):
    def said(*words):
        assert main(["cache", *words]) == 0
        return capsys.readouterr().out

    assert said() == f"{folder} holds 0 kernels, 0 bytes of at most 1.0 GiB\n"
    for source in "ab":
        fetched(bytes(1504), source)
    assert said("show") == f"{folder} holds 2 kernels, 3.0 KiB of at most 1.0 GiB\n"
    with monkeypatch.context() as patch:
        patch.setenv("KERNFOLD_CACHE_LIMIT", "1G")
        assert main(["cache", "clear"]) == 1 and "Cannot clear" in capsys.readouterr().out
    assert said("clear").startswith("Deleted 2 kernels, 3.0 KiB\n") and not list(folder.iterdir())
    folder.rmdir()
    folder.touch()
    assert "is not used: it is not a folder" in said()
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(folder / "within a file"))
    assert "is not used" in said()
