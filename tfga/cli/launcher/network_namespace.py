"""Isolating this process and its children in a network namespace with only a loopback device."""

import ctypes
import os
import pathlib
import socket
import struct
import sys

_CLONE_NEWNET, _CLONE_NEWUSER = 0x40000000, 0x10000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def enter_network_namespace() -> None:
    """Enters a new network namespace. Raises OSError if the system cannot create one."""
    if sys.platform != "linux":
        raise OSError("only Linux has network namespaces")
    import fcntl

    libc, uid, gid = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNET):
        # An unprivileged process also needs a user namespace, with its IDs mapped to themselves.
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(os.strerror(ctypes.get_errno()))
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, line in maps.items():
            pathlib.Path("/proc/self", name).write_text(line)
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
