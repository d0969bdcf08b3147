"""Real HAProxy, running deploy/haproxy/haproxy.cfg."""

import contextlib
import re

from harness import ROOT, background, free_port, http_status, tool, wait_for

FOLDER = ROOT / "deploy/haproxy"


class Proxy:
    def __init__(self, replicas):
        self.replicas = replicas
        self.address, self.status = (f"127.0.0.1:{free_port()}" for _ in range(2))

    def replicas_up(self):
        metrics = http_status(f"http://{self.status}/metrics")[1]
        return sum(
            map(int, re.findall(r"haproxy_backend_active_servers\S* (\d+)", metrics))
        )


@contextlib.contextmanager
def running_proxy(replicas, folder):
    """Each of the servers needs a --health-listen."""
    proxy = Proxy(replicas)
    lines = ["backend replicas from reflexd"]
    for i, server in enumerate(replicas):
        health = server.ready["health_listen"].split(":")[1]
        lines.append(f"  server replica{i} {server.address} port {health}")
    listed = folder / "replicas.cfg"
    listed.write_text("\n".join(lines) + "\n")
    command = [tool("haproxy"), "-db", "-f", FOLDER / "haproxy.cfg", "-f", listed]
    env = {
        "PROXY_LISTEN": proxy.address,
        "PROXY_STATUS_LISTEN": proxy.status,
        "PROXY_MAX_CONNECTIONS": "200",
    }
    with background(command, folder / "proxy.log", env):
        wait_for("the replicas", lambda: proxy.replicas_up() == len(replicas))
        yield proxy
