"""Renders the Helm chart, and runs what it describes without a cluster."""

import base64
import contextlib
import json
import socket
import struct
import threading

import yaml

from harness import BIN, ROOT, background, free_port, run, tool, wait_for

CHART = ROOT / "deploy/helm/reflexd"


def helm(*arguments, values=None, **options):
    return run(
        tool("helm"),
        *arguments,
        "--values=-",
        input=json.dumps(values or {}),
        **options,
    )


def render(values=None):
    """The objects of the release `reflexd`, by kind and name."""
    text = helm(
        "template", "reflexd", CHART, "--namespace=robots", values=values
    ).stdout
    return {
        (o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o
    }


def contents(source):
    """The bytes under each key of a Secret or a ConfigMap."""
    decode = base64.b64decode if source["kind"] == "Secret" else str.encode
    return {key: decode(value) for key, value in source["data"].items()}


def image_environment():
    """The ENV of the Dockerfile's last stage."""
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    last = [line for line in lines if line.startswith("ENV ")][-1]
    return dict(setting.split("=") for setting in last.split()[1:])


class Pod:
    """A Deployment's container, as a command for this machine.

    Its volumes are folders under `folder`, its 0.0.0.0 is `host`, and `ports`
    gives a port in place of each of its own.
    """

    def __init__(self, objects, name, folder, host, ports):
        self.folder, self.host, self.ports = folder, host, ports
        spec = objects["Deployment", name]["spec"]["template"]["spec"]
        (self.container,) = spec["containers"]
        self.mounts = {
            mount["mountPath"]: folder / mount["name"]
            for mount in self.container["volumeMounts"]
        }
        for volume in spec["volumes"]:
            (folder / volume["name"]).mkdir(parents=True)
            for path, data in self._files(objects, volume).items():
                (folder / volume["name"] / path).write_bytes(data)

        words = self.container.get("command", [str(BIN / "reflexd")])
        self.command = [
            self._local(word) for word in words + self.container.get("args", [])
        ]
        settings = {} if "command" in self.container else image_environment()
        for setting in self.container.get("env", []):
            settings[setting["name"]] = self._value(objects, setting)
        self.env = {name: self._local(value) for name, value in settings.items()}

    def address(self, port):
        return f"{self.host}:{self.ports[port]}"

    @contextlib.contextmanager
    def running(self, ready):
        log = self.folder / "log"
        with background(self.command, log, self.env) as self.process:
            wait_for("the pod", lambda: self.process.poll() is not None or ready(self))
            assert self.process.poll() is None, log.read_text()
            yield self

    @staticmethod
    def _files(objects, volume):
        if "configMap" in volume:
            return contents(objects["ConfigMap", volume["configMap"]["name"]])
        if "secret" not in volume:
            return {}
        data = contents(objects["Secret", volume["secret"]["secretName"]])
        return {item["path"]: data[item["key"]] for item in volume["secret"]["items"]}

    @staticmethod
    def _value(objects, setting):
        if "value" in setting:
            return setting["value"]
        source = setting["valueFrom"]["secretKeyRef"]
        return contents(objects["Secret", source["name"]])[source["key"]].decode()

    def _local(self, word):
        flag, equals, value = word.rpartition("=")
        if value.startswith("0.0.0.0:"):
            return flag + equals + self.address(int(value.removeprefix("0.0.0.0:")))
        for path, folder in self.mounts.items():
            if path != "/tmp" and value.startswith(path):
                return flag + equals + str(folder) + value.removeprefix(path)
        return word


def free_ports():
    return {port: free_port() for port in (50051, 50052, 9464, 8404, 8000)}


@contextlib.contextmanager
def nameserver(name, addresses):
    """Answers for one name with what is in the list at the time. Yields HOST:PORT."""
    question = b"".join(bytes([len(part)]) + part.encode() for part in name.split("."))
    question += b"\0\0\1\0\1"  # For IPv4 addresses.

    def answer():
        while (received := listener.recvfrom(512))[0]:
            query, client = received
            asked = query[12 : query.index(b"\0", 12) + 5]
            found = list(addresses) if asked == question else []
            reply = query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0) + asked
            for address in found:
                reply += struct.pack("!3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(
                    address
                )
            listener.sendto(reply, client)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.sendto(b"", listener.getsockname())
            thread.join()
