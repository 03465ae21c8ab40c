"""Everything that differs between Linux, macOS and Windows."""

import errno
import mmap
import os
import select
import socket
import stat
import struct
import subprocess
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from replaydb._core.errors import AccessDenied

HAS_UNIX_SOCKETS = sys.platform != "win32"
# Readers of a shared map rely on seeing another process's stores in order, which x86 promises and Arm does not.
CAN_SHARE_MAPS = sys.platform == "linux" and os.uname().machine == "x86_64"
BINARY: int = getattr(os, "O_BINARY", 0)
ALLOW_NETWORK = "REPLAYDB_ALLOW_NETWORK_FS"
SCRATCH_LOCK = "seat.lock"

_NETWORK_FILE_SYSTEMS = frozenset(
    "nfs nfs4 cifs smb smb2 smb3 smbfs afs afpfs lustre gpfs beegfs ceph glusterfs panfs wekafs webdav 9p "
    "fuse.sshfs fuse.glusterfs fuse.ceph fuse.ceph-fuse fuse.s3fs fuse.gcsfuse fuse.rclone fuse.juicefs".split()
)


def runtime_folder() -> Path:
    """This user's private folder for locks and sockets.

    It ignores TMPDIR and XDG_RUNTIME_DIR, which differ between a batch job and a login shell.
    """
    if sys.platform == "win32":
        folder = Path.home() / "AppData" / "Local" / "replaydb"
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = Path(f"/tmp/replaydb-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise AccessDenied(f"Cannot make {folder}, where locks and sockets live: {error.strerror}.") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise AccessDenied(f"{folder} must be a folder that only you can enter. Remove it and try again.")
    return folder


def scratch_of(path: Path) -> Path:
    """The private folder beside an open store."""
    return path.with_name(f".{path.name}.scratch")


def one_spelling(path: Path) -> str:
    """The same text for all the spellings of a resolved path that its file system takes for one."""
    if sys.platform == "darwin":
        case_sensitive = 11  # _PC_CASE_SENSITIVE, for which Python has no name
        text = unicodedata.normalize("NFC", str(path))
        with suppress(OSError):
            return text if os.pathconf(path.parent, case_sensitive) else text.casefold()
        return text
    return os.path.normcase(_without_device_prefix(str(path)))


def _without_device_prefix(path: str) -> str:
    """Windows lets a long path start with \\\\?\\, which is followed by a drive or by UNC and a server."""
    if not path.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    return "\\" + path[7:] if path[4:8].upper() == "UNC\\" else path[4:]


def share_like(model: Path, file: Path) -> None:
    """Give a file the readers and writers of another, and no more. It does nothing if either is missing."""
    with suppress(OSError):
        wanted, found = model.stat(), file.stat()
        mode = wanted.st_mode & 0o666
        if sys.platform != "win32" and found.st_gid != wanted.st_gid:
            try:
                os.chown(file, -1, wanted.st_gid)
            except PermissionError:
                mode &= ~0o060
        if stat.S_IMODE(found.st_mode) != mode | 0o600:
            file.chmod(mode | 0o600)


def listen_privately(address: Path) -> tuple[socket.socket, bytes]:
    """A listener that only this user can use, and the secret (if any) that a client must send first."""
    address.unlink(missing_ok=True)
    if not HAS_UNIX_SOCKETS:
        listener, secret = socket.create_server(("127.0.0.1", 0), backlog=1024), os.urandom(32)
        address.write_bytes(listener.getsockname()[1].to_bytes(2, "big") + secret)
        return listener, secret
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(address))
    address.chmod(0o600)
    listener.listen(1024)
    return listener, b""


def connect_privately(address: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX if HAS_UNIX_SOCKETS else socket.AF_INET)
    try:
        if HAS_UNIX_SOCKETS:
            connection.connect(str(address))
        else:
            note = address.read_bytes()
            connection.connect(("127.0.0.1", int.from_bytes(note[:2], "big")))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(note[2:])
    except BaseException:
        connection.close()
        raise
    return connection


def input_check(connection: socket.socket) -> Callable[[], bool]:
    """A function for a loop that waits for input: it says whether to stop, and lets other processes have the core."""
    if sys.platform == "win32":
        return lambda: True
    poller = select.poll()
    with suppress(ValueError):  # closed by another thread, which the first read reports
        poller.register(connection, select.POLLIN)

    def check() -> bool:
        if not (ready := bool(poller.poll(0))):
            os.sched_yield()
        return ready

    return check


def detached() -> dict[str, Any]:
    """Popen arguments that keep Ctrl-C and the terminal's end from reaching the child."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def process_identity(pid: int) -> str | None:
    """Text that names this run of the process and no later one with its pid; None if it has ended."""
    if sys.platform == "linux":
        # Ticks since boot, unlike a start time, stay the same when the clock is set.
        try:
            state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except (FileNotFoundError, ProcessLookupError, PermissionError, ValueError):
            return None
        return None if state in b"ZX" else f"{pid} {int(rest[18])} {boot}"
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        started = _start_on_macos(pid) if sys.platform == "darwin" else f"{process.create_time():.2f}"
    except psutil.Error:
        return None
    return started and f"{pid} {started}"


def _start_on_macos(pid: int) -> str | None:
    """The kernel's own record. psutil adjusts it when the clock is set, so a live process would seem a new one."""
    import ctypes

    bsd_info_flavor, start_offset = 3, 120  # PROC_PIDTBSDINFO, and pbi_start_tvsec in its proc_bsdinfo
    info = ctypes.create_string_buffer(136)
    filled = ctypes.CDLL(None).proc_pidinfo(pid, bsd_info_flavor, ctypes.c_uint64(0), info, len(info))
    if filled != len(info):
        return None
    seconds, microseconds = struct.unpack_from("=QQ", info, start_offset)
    return f"{seconds}.{microseconds:06}"


def is_stopped(pid: int) -> bool:
    """As by SIGSTOP or a debugger."""
    import psutil

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def is_running(identity: str) -> bool:
    pid = identity.partition(" ")[0]
    return pid.isascii() and pid.isdigit() and len(pid) < 11 and process_identity(int(pid)) == identity


def network_file_system(path: Path) -> str | None:
    """The type of the file system that holds the path, if it is reached over a network."""
    import psutil

    if (local := _without_device_prefix(str(path))).startswith("\\\\"):
        return "smb"
    path = Path(local)
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and (mount.fstype in _NETWORK_FILE_SYSTEMS or "remote" in mount.opts.split(",")):
        return str(mount.fstype)
    return None


def untrusted_file_system(path: Path) -> str | None:
    """The same, unless the user has said that only this host opens stores there."""
    return None if os.environ.get(ALLOW_NETWORK) else network_file_system(path)


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's entries, durable. Never use it on a file that DuckDB has open."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        _flush_drive(descriptor)
    finally:
        os.close(descriptor)


def sync_data(descriptor: int) -> None:
    """Make what was written durable, with no more of the file's metadata than is needed to read it."""
    if sys.platform == "linux":
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)
        _flush_drive(descriptor)


def _flush_drive(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # some file systems have no such call
                raise


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    if sys.platform == "win32":
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)
    return os.pwrite(descriptor, data, offset)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    if sys.platform == "win32":
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)
    return os.pread(descriptor, size, offset)


def memory_file() -> IO[bytes]:
    """A file with no name that needs no disk, where the system has such files."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("replaydb"), "r+b", buffering=0)
    import tempfile

    return tempfile.TemporaryFile(buffering=0)


def open_from_process(pid: int, descriptor: int) -> IO[bytes]:
    """For reading, a file that another of this user's processes has open. It needs `CAN_SHARE_MAPS`."""
    return open(
        f"/proc/{pid}/fd/{descriptor}", "rb", 0, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)
    )


def has_ended(pipe: int) -> bool:
    """Whether a pipe to which nothing is ever written has lost its last writer."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return bool(poller.poll(0))


def reserve(file: IO[bytes], size: int) -> None:
    """Grow a file, and take its space now. A write through a map that finds no space is a fatal signal."""
    start = file.seek(0, os.SEEK_END)
    if sys.platform == "linux" and size > start:
        os.posix_fallocate(file.fileno(), start, size - start)
    while (left := size - file.seek(0, os.SEEK_END)) > 0:
        file.write(bytes(min(left, 2**20)))


def discard(file: IO[bytes], pages: mmap.mmap) -> None:
    """Free a mapped file's space although others still map it. They then read zeros.

    On tmpfs, reading what was freed takes space again, and is a fatal signal if there is none. So a file stays whole
    on one that has a limit; that of `memory_file` has none.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            device = os.fstat(file.fileno()).st_dev
            mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
            if not any(mount[2] == f"{os.major(device)}:{os.minor(device)}" and "tmpfs" in mount for mount in mounts):
                pages.madvise(mmap.MADV_REMOVE)


def open_beside_duckdb(path: Path) -> int | None:
    """A descriptor for reading. Windows gives none, and lets nobody else replace the open file either."""
    return None if sys.platform == "win32" else os.open(path, os.O_RDONLY)


def drop_locks(path: Path) -> None:
    """Give up DuckDB's lock on a file that stays attached. On Windows it lasts until the file is detached."""
    with suppress(OSError):
        if (descriptor := open_beside_duckdb(path)) is not None:
            os.close(descriptor)


def allow_many_sockets() -> None:
    """Raise the soft limit on descriptors, which is 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 10_240)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def return_free_memory() -> None:
    """glibc keeps what large arrays have freed, which would count against the owner's limit."""
    if sys.platform == "linux":
        import ctypes

        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


def on_fork(before: Callable[[], None], in_child: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_child=in_child)
