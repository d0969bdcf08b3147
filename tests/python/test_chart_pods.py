"""The real programs, run with what the Helm chart gives their containers."""

import contextlib
import os
import signal
import ssl

import grpc
import numpy as np
import pytest

import reflexd
from authority import Authority
from chart_support import Pod, contents, free_ports, nameserver, render
from harness import CARTPOLE, PATIENCE, http_status, run, tool, wait_for

OBSERVATION = np.array([0, 0.05], np.float32)


def passes(pod, probe):
    """Does what the kubelet does for a gRPC probe."""
    settings = pod.container[probe]["grpc"]
    service = settings.get("service", "").encode()
    with grpc.insecure_channel(pod.address(settings["port"])) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            return (
                check(bytes([10, len(service)]) + service, timeout=PATIENCE)
                == b"\x08\x01"
            )
        except grpc.RpcError:
            return False


def server_pod(objects, folder, host="127.0.0.1", ports=None):
    pod = Pod(objects, "reflexd", folder, host, ports or free_ports())
    return pod.running(lambda pod: passes(pod, "startupProbe"))


def credentials(objects, role, folder):
    (folder / "ca.crt").write_bytes(
        contents(objects["Secret", "reflexd-tls"])["ca.crt"]
    )
    token = contents(objects["Secret", "reflexd-tokens"])[role].decode()
    return {"token": token, "tls_ca": folder / "ca.crt"}


def test_the_defaults_serve_securely_and_drain(tmp_path):
    objects = render({"shutdown": {"drainSeconds": 600}})
    operator, robot = (
        credentials(objects, role, tmp_path) for role in ("operator", "robot")
    )
    with server_pod(objects, tmp_path / "pod") as pod:
        address = pod.address(50051)
        with reflexd.Client(address, **operator) as client:
            client.models.upload("pole", CARTPOLE)
        with reflexd.Client(address, **robot) as client:
            assert client.session("pole", timeout=PATIENCE).step(OBSERVATION).shape == (
                1,
            )
            with pytest.raises(reflexd.PermissionDeniedError):
                client.models.upload("pole", CARTPOLE)
        with (
            reflexd.Client(address, tls_ca=robot["tls_ca"]) as client,
            pytest.raises(reflexd.UnauthenticatedError),
        ):
            client.evaluate("pole", OBSERVATION)
        assert (
            "reflexd_steps_total"
            in http_status(f"http://{pod.address(9464)}/metrics")[1]
        )

        assert passes(pod, "readinessProbe")
        pod.process.send_signal(signal.SIGTERM)
        wait_for("readiness to end", lambda: not passes(pod, "readinessProbe"))
        assert passes(pod, "livenessProbe")
    assert (tmp_path / "pod/data/reflexd.db").exists()


def test_openpis_clients_have_a_service_and_pass_the_network_policy(
    tmp_path, monkeypatch
):
    openpi = pytest.importorskip("openpi_support")
    assert ("Service", "reflexd-websocket") not in render()
    peers = [{"namespaceSelector": {"matchLabels": {"team": "arms"}}}]
    objects = render(
        {
            "websocket": {"enabled": True},
            "networkPolicy": {"enabled": True, "clients": peers},
            "extraArgs": [f"--model=pole={CARTPOLE}"],
        }
    )
    (port,) = objects["Service", "reflexd-websocket"]["spec"]["ports"]
    rule = objects["NetworkPolicy", "reflexd"]["spec"]["ingress"][0]
    assert rule["from"] == peers and {"port": port["targetPort"]} in rule["ports"]
    robot = credentials(objects, "robot", tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(robot["tls_ca"]))
    with server_pod(objects, tmp_path / "pod") as pod:
        numbers = {p["name"]: p["containerPort"] for p in pod.container["ports"]}
        address = f"wss://{pod.address(numbers[port['targetPort']])}"
        policy = openpi.Policy(address, api_key=robot["token"])
        assert policy.infer({"observation": OBSERVATION})["actions"].shape == (1, 1)
        with pytest.raises(Exception, match="HTTP 401"):
            openpi.Policy(address)
        # The client checks the Service's name against the certificate.
        secret = contents(objects["Secret", "reflexd-tls"])
        names = run(
            *(tool("openssl"), "x509", "-noout", "-ext", "subjectAltName"),
            input=secret["tls.crt"].decode(),
        )
        assert "DNS:reflexd-websocket.robots.svc," in names.stdout


def test_client_certificates_in_place_of_tokens(tmp_path):
    objects = render(
        {"auth": {"anonymous": True}, "tls": {"requireClientCertificate": True}}
    )
    authority = Authority(tmp_path, "chart")
    secret = contents(objects["Secret", "reflexd-tls"])
    authority.cert.write_bytes(secret["ca.crt"])
    authority.key.write_bytes(secret["ca.key"])
    cert, key = authority.issue("robot")
    with server_pod(objects, tmp_path / "pod") as pod:
        address = pod.address(50051)
        with reflexd.Client(
            address, tls_ca=authority.cert, tls_cert=cert, tls_key=key
        ) as client:
            client.models.upload("pole", CARTPOLE)
        with (
            reflexd.Client(address, tls_ca=authority.cert, retry_for=0) as client,
            pytest.raises(reflexd.UnavailableError),
        ):
            client.evaluate("pole", OBSERVATION)


def test_replicas_behind_the_proxy(database, tmp_path):
    objects = render(
        {
            "replicas": 2,
            "postgresql": {"uri": database.create()},
            "proxy": {"maxConnections": 100},
        }
    )
    ports, hosts = free_ports(), ["127.0.0.2", "127.0.0.3"]
    proxy = Pod(objects, "reflexd-proxy", tmp_path / "proxy", "127.0.0.1", ports)
    assert ("Service", "reflexd-replicas") in objects
    published = hosts[:1]

    def status(path):
        return http_status(f"http://{proxy.address(8404)}{path}")

    with contextlib.ExitStack() as stack:
        pods = [
            stack.enter_context(server_pod(objects, tmp_path / host, host, ports))
            for host in hosts
        ]
        proxy.env |= {
            "PATH": f"{tool('haproxy').parent}:{os.environ['PATH']}",
            "PROXY_NAMESERVER": stack.enter_context(
                nameserver("reflexd-replicas.robots.svc.cluster.local", published)
            ),
            "PROXY_REPLICAS_PORT": str(ports[50051]),
            "PROXY_HEALTH_PORT": str(ports[50052]),
        }
        ready = proxy.container["readinessProbe"]["httpGet"]["path"]
        stack.enter_context(proxy.running(lambda _: status(ready)[0] == 200))
        client = stack.enter_context(
            reflexd.Client(
                proxy.address(50051), **credentials(objects, "operator", tmp_path)
            )
        )
        client.models.upload("pole", CARTPOLE)
        steps = np.tile(OBSERVATION, (2, 1, 1))
        expected = client.evaluate("pole", steps)[:, 0]

        # A replica that DNS names later gets its share.
        def metrics(pod):
            return http_status(f"http://{pod.address(9464)}/metrics")[1]

        wait_for(
            "the model to reach the second replica",
            lambda: 'model="pole"' in metrics(pods[1]),
        )
        published.append(hosts[1])
        wait_for(
            "two replicas",
            lambda: (
                'haproxy_backend_active_servers{proxy="replicas"} 2'
                in status("/metrics")[1]
            ),
        )
        robots = [
            client.session("pole", f"robot-{i}", timeout=PATIENCE) for i in range(24)
        ]
        for robot in robots:
            np.testing.assert_array_equal(robot.step(OBSERVATION), expected[0])
        assert all(
            'reflexd_sessions_open{model="pole"} 0' not in metrics(pod) for pod in pods
        )

        pods[0].process.kill()
        for robot in robots:
            np.testing.assert_array_equal(robot.step(OBSERVATION), expected[1])

        # The kubelet renews all of a Secret's files at once.
        renewed = tmp_path / "proxy/tls"
        cert, key = Authority(tmp_path, "later").issue("renewed")
        (renewed / "tls.key").write_bytes(key.read_bytes())
        cert_text = cert.read_text()
        cert.replace(renewed / "tls.crt")
        wait_for(
            "the renewed certificate",
            lambda: (
                ssl.get_server_certificate(("127.0.0.1", ports[50051])) == cert_text
            ),
        )
