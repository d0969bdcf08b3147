"""Two network namespaces, joined by a link that delays, reorders and drops."""

import contextlib
import fcntl
import heapq
import os
import random
import select
import struct
import threading
import time

import pytest

from harness import run, tool

SERVER_HOST, ROBOT_HOST = "192.0.2.1", "192.0.2.2"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class BadLink:
    """It carries the packets itself, because not every kernel has netem."""

    def __init__(self, stack, loss, delay):
        self._loss, self._delay = loss, delay
        self.dropped = 0
        self.connections = set()
        self._forgotten = set()
        ends = [
            self._end(stack, "server", SERVER_HOST),
            self._end(stack, "robot", ROBOT_HOST),
        ]
        (self.at_server, server), (self.at_robot, robot) = ends
        self._other_end = {server: robot, robot: server}
        self._stopping = False
        thread = threading.Thread(target=self._carry)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, self, "_stopping", True)

    @staticmethod
    def _end(stack, side, host):
        """Returns the prefix of a command that runs there, and its device's file."""
        ip, name = tool("ip"), f"rx{os.getpid()}{side}"
        made = run(ip, "netns", "add", name, check=False).returncode == 0
        if made:
            stack.callback(run, ip, "netns", "delete", name)
        if not made or not os.access("/dev/net/tun", os.W_OK):
            pytest.skip("making a network needs root and /dev/net/tun")
        device = os.open("/dev/net/tun", os.O_RDWR)
        stack.callback(os.close, device)
        request = struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER)
        fcntl.ioctl(device, _TUNSETIFF, request)
        run(ip, "link", "set", name, "netns", name)
        run(ip, "-n", name, "address", "add", f"{host}/24", "dev", name)
        for interface in name, "lo":
            run(ip, "-n", name, "link", "set", interface, "up")
        return [ip, "netns", "exec", name], device

    def forget_connections(self):
        """Drops all that they send from now on, as a router that restarts does."""
        self._forgotten = set(self.connections)

    def _carry(self):
        dice, flying = random.Random(1), []
        while not self._stopping:
            wait = max(flying[0][0] - time.monotonic(), 0) if flying else 0.05
            for device in select.select(self._other_end, [], [], wait)[0]:
                packet = os.read(device, 65536)
                if packet[0] != 0x45:  # Such as IPv6's greetings.
                    continue
                ports = frozenset((packet[20:22], packet[22:24]))
                self.connections.add(ports)
                if ports in self._forgotten or dice.random() < self._loss:
                    self.dropped += 1
                    continue
                due = time.monotonic() + dice.uniform(*self._delay)
                heapq.heappush(flying, (due, self._other_end[device], packet))
            while flying and flying[0][0] <= time.monotonic():
                os.write(*heapq.heappop(flying)[1:])


@contextlib.contextmanager
def bad_link(loss=0.05, delay=(0.005, 0.025)):
    """Each way, it loses that share of the packets, and delays within that range."""
    with contextlib.ExitStack() as stack:
        yield BadLink(stack, loss, delay)
