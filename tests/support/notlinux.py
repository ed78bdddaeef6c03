"""Takes from this interpreter what Python on macOS lacks. Run as a program, it is then the `gpuce` command.

It imports nothing of gpuce's before that, so what modules do as they load is covered too.
"""

import builtins
import ctypes
import errno
import fcntl
import io
import os
import re
import resource
import select
import selectors
import signal
import socket
import sys
import time

LACKING = {
    os: r"sched_(?!yield|get_priority).*|SCHED_(BATCH|IDLE|RESET.*)|pidfd_open|P_PIDFD|pipe2|memfd_create|MFD_.*"
    r"|eventfd.*|EFD_.*|timerfd_.*|O_(PATH|TMPFILE|NOATIME|DIRECT|LARGEFILE|RSYNC)|[gs]etres[ug]id|.*xattr|XATTR_.*"
    r"|fdatasync|posix_fa(llocate|dvise)|POSIX_FADV_.*|copy_file_range|splice|getrandom|unshare|setns"
    r"|CLONE_.*|waitid.*|ST_(?!RDONLY|NOSUID).*|(GRND|RWF|SPLICE_F)_.*",
    signal: r"sigwaitinfo|sigtimedwait|pidfd_send_signal|SIG(RTMIN|RTMAX|PWR|POLL|CLD|STKFLT)",
    socket: r"MSG_(NOSIGNAL|CMSG_CLOEXEC|MORE)|SOCK_(NONBLOCK|CLOEXEC)|SO_(PEERCRED|PASSCRED)|SCM_CREDENTIALS"
    r"|TCP_(KEEPIDLE|USER_TIMEOUT|CORK|QUICKACK)|AF_(NETLINK|PACKET)"
    r"|TCP_(CONGESTION|DEFER_ACCEPT|INFO|LINGER2|SYNCNT)|SO_(BINDTODEVICE|DOMAIN|MARK|PRIORITY|PROTOCOL)",
    select: r"epoll|EPOLL.*|POLLRDHUP",
    resource: r"prlimit|RLIMIT_(MSGQUEUE|NICE|RTPRIO|RTTIME|SIGPENDING)|RUSAGE_THREAD",
    fcntl: r"F_([GS]ETPIPE_SZ|[GS]ETSIG|[GS]ETLEASE|NOTIFY|.*SEAL.*)|FICLONE.*|F_.ETLKW?64",
    time: r"CLOCK_(BOOTTIME|TAI)|pthread_getcpuclockid",
}
LACKING_IN_C = r"prctl|syncfs|syscall|fallocate.*|memfd_create|renameat2|setfs[ug]id|statx|inotify_.*"


def without_proc(function):
    def refusing(*arguments, **options):
        path = arguments[0] if arguments else None
        if isinstance(path, str | bytes | os.PathLike) and re.match("/(proc|sys)(/|$)", os.fsdecode(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return function(*arguments, **options)

    for able in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
        if function in able:
            able.add(refusing)
    return staticmethod(refusing)


def refuse_abstract_sockets(event, arguments):
    if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("\0", b"\0"):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def pretend():
    for module, pattern in LACKING.items():
        for name in [name for name in vars(module) if re.fullmatch(pattern, name)]:
            delattr(module, name)
    selectors.DefaultSelector = selectors.PollSelector
    builtins.open = io.open = without_proc(open)
    for name in "open", "stat", "lstat", "readlink", "listdir", "scandir":
        setattr(os, name, without_proc(getattr(os, name)))
    sys.addaudithook(refuse_abstract_sockets)
    find = ctypes.CDLL.__getitem__
    ctypes.CDLL.__getitem__ = lambda library, name: find(
        library, f"no_{name}" if re.fullmatch(LACKING_IN_C, name) else name
    )
    darwin = os.uname_result(("Darwin", *os.uname()[1:]))
    os.uname = lambda: darwin


if __name__ == "__main__":
    del sys.path[0]  # Its neighbours have the names of other packages.
    pretend()
    from gpuce.cli import main

    sys.exit(main())
