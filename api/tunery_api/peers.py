"""Which account holds the other end of a connection on loopback. The kernel tells, by sock_diag(7)."""

import ipaddress
import socket
import struct

Address = tuple[str, int]

_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_ESTABLISHED = 1
_HEADER = struct.Struct("=IHHII")
# Of an inet_diag_msg: the state, then the owner and the inode.
_ANSWER = struct.Struct("=xB62xII")


def account_of(client: Address, server: Address) -> int | None:
    """None if the client has closed its end, which then has no owner; or if the kernel can't tell."""
    try:
        source, target = (ipaddress.ip_address(host) for host, _ in (client, server))
        family = socket.AF_INET if source.version == 4 else socket.AF_INET6
        ends = struct.pack("!HH16s16s", client[1], server[1], source.packed, target.packed)
        # Every state, any interface, and no cookie.
        question = struct.pack("=BB2xi", family, socket.IPPROTO_TCP, -1) + ends + struct.pack("=Iq", 0, -1)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(question), _BY_FAMILY, _REQUEST, 0, 0) + question)
            answer = kernel.recv(8192, socket.MSG_DONTWAIT)
    except (OSError, ValueError):
        return None
    if _HEADER.unpack_from(answer)[1] != _BY_FAMILY:
        return None
    state, account, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    return account if state == _ESTABLISHED and inode else None
