"""The Helm chart before helm's checks, and before a real kube-apiserver."""

import json
import secrets

import pytest
import yaml

from chart_support import CHART, contents, helm, render
from harness import background, free_port, run, tool, wait_for

DATABASE = {"uri": "postgresql://reflexd:secret@db/reflexd"}
OWN_SECRETS = {"auth": {"existingSecret": "mine"}, "tls": {"existingSecret": "mine"}}

VALUES = {
    "defaults": {},
    "open": {
        "auth": {"anonymous": True},
        "tls": {"enabled": False},
        "persistence": {"enabled": False},
    },
    "mutual": {
        "auth": {"anonymous": True},
        "tls": {"existingSecret": "mine", "requireClientCertificate": True},
        "persistence": {"existingClaim": "mine"},
    },
    "three": OWN_SECRETS | {"replicas": 3, "postgresql": DATABASE},
    "mesh": OWN_SECRETS
    | {"replicas": 2, "postgresql": DATABASE, "proxy": {"enabled": False}},
    "everything": OWN_SECRETS
    | {
        "autoscaling": {"enabled": True},
        "postgresql": {"existingSecret": "mine"},
        "gpu": {"enabled": True, "runtimeClassName": "nvidia"},
        "image": {"tag": "1"},
        "imagePullSecrets": [{"name": "mine"}],
        "podDisruptionBudget": {"maxUnavailable": "25%"},
        "service": {"type": "LoadBalancer", "port": 8001, "annotations": {"a": "b"}},
        "websocket": {"enabled": True, "service": {"type": "NodePort", "port": 443}},
        "networkPolicy": {"enabled": True, "clients": [{"podSelector": {}}]},
        "monitoring": {
            "serviceMonitor": True,
            "alerts": True,
            "dashboard": True,
            "labels": {"release": "prometheus"},
        },
        "extraArgs": ["--model-option=walk:keep-versions=3"],
        "extraEnv": [{"name": "PGSSLMODE", "value": "require"}],
        "extraVolumes": [{"name": "models", "configMap": {"name": "models"}}],
        "extraVolumeMounts": [{"name": "models", "mountPath": "/models"}],
        "podAnnotations": {"a": "b: c"},
        "podLabels": {"team": "7"},
        "nodeSelector": {"gpu": "true"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "priorityClassName": "robots",
    },
}


def stand_in_definition(kind):
    """Lets the Prometheus Operator's kind exist. It checks nothing in the spec."""
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [
                {
                    "name": "v1",
                    "served": True,
                    "storage": True,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


class Cluster:
    def __init__(self, folder, port, token):
        config = {
            "clusters": [
                {
                    "name": "c",
                    "cluster": {
                        "server": f"https://127.0.0.1:{port}",
                        "certificate-authority": str(folder / "apiserver.crt"),
                    },
                }
            ],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [
                {
                    "name": "x",
                    "context": {"cluster": "c", "user": "u", "namespace": "robots"},
                }
            ],
            "current-context": "x",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        # Both tools get these, so neither can reach a developer's own cluster.
        self.flags = [f"--kubeconfig={folder / 'kubeconfig'}"]
        self.env = {
            "KUBECACHEDIR": str(folder / "cache"),
            "HELM_KUBEAPISERVER": "",
            "HELM_KUBECONTEXT": "",
        }

    def kubectl(self, *arguments, **options):
        return run(tool("kubectl"), *self.flags, *arguments, env=self.env, **options)

    def apply(self, objects, *flags, **options):
        return self.kubectl(
            "apply",
            "--server-side",
            "-f",
            "-",
            *flags,
            input=yaml.safe_dump_all(objects),
            **options,
        )

    def dry_run(self, objects, **options):
        return self.apply(
            objects,
            "--dry-run=server",
            "--validate=strict",
            "--warnings-as-errors",
            **options,
        )

    def install(self, release, values):
        return helm(
            "upgrade",
            "--install",
            release,
            CHART,
            *self.flags,
            "--namespace=robots",
            values=values,
            env=self.env,
        )

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json").stdout)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run(tool("openssl"), "ecparam", "-genkey", "-name", "prime256v1", "-out", key)
    etcd = [
        *(tool("etcd"), f"--data-dir={folder / 'etcd'}", f"--listen-peer-urls={peers}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
    ]
    apiserver = [
        *(tool("kube-apiserver"), f"--etcd-servers={store}", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", f"--secure-port={port}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--token-auth-file={folder / 'tokens'}", "--authorization-mode=RBAC"),
        *("--service-cluster-ip-range=10.0.0.0/24", "--service-account-issuer=test"),
        *(
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        ),
    ]
    cluster = Cluster(folder, port, token)
    with (
        background(etcd, folder / "etcd.log"),
        background(apiserver, folder / "apiserver.log") as process,
    ):

        def ready():
            assert process.poll() is None
            return cluster.kubectl("get", "--raw=/readyz", check=False).returncode == 0

        wait_for("kube-apiserver", ready, timeout=180)
        # A Deployment that breaks the strictest Pod Security Standard gets a warning.
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        namespace = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": "robots", "labels": labels},
        }
        cluster.apply(
            [namespace, *map(stand_in_definition, ["ServiceMonitor", "PrometheusRule"])]
        )
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield cluster


@pytest.mark.parametrize("name", VALUES)
def test_lint(name):
    helm("lint", "--strict", CHART, values=VALUES[name])


@pytest.mark.parametrize("name", VALUES)
def test_server_side_dry_run(cluster, name):
    objects = render(VALUES[name])
    assert cluster.dry_run(objects.values()).stdout.count("dry run") == len(objects)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"extraVolumeMounts": [{"name": "absent", "mountPath": "/a"}]}, "Not found"),
        (
            {"extraVolumes": [{"name": "host", "hostPath": {"path": "/srv"}}]},
            "PodSecurity",
        ),
    ],
)
def test_the_dry_run_can_fail(cluster, fault, words):
    assert (
        words
        in cluster.dry_run(render(VALUES["open"] | fault).values(), check=False).stderr
    )


def test_upgrades_keep_the_tokens_and_the_authority(cluster, tmp_path):
    def secret(name):
        return contents(cluster.get("secret", f"reflexd-fleet-{name}"))

    notes = cluster.install("fleet", {}).stdout
    assert "get secret reflexd-fleet-tokens" in notes
    tokens, first = secret("tokens"), secret("tls")

    cluster.install("fleet", {"replicas": 3, "postgresql": DATABASE})
    assert (secret("tokens"), secret("tls")) == (tokens, first)
    selector = cluster.get("service", "reflexd-fleet")["spec"]["selector"]
    assert (
        selector
        == cluster.get("deployment", "reflexd-fleet-proxy")["spec"]["selector"][
            "matchLabels"
        ]
    )
    cluster.get("persistentvolumeclaim", "reflexd-fleet")

    cluster.install("fleet", {"tls": {"hosts": ["robots.example", "192.0.2.1"]}})
    (tmp_path / "ca.crt").write_bytes(first["ca.crt"])
    run(
        *(tool("openssl"), "verify", "-x509_strict", "-CAfile", tmp_path / "ca.crt"),
        *("-verify_hostname", "robots.example", "-verify_ip", "192.0.2.1"),
        input=secret("tls")["tls.crt"].decode(),
    )


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"replicas": 2}, "set postgresql.uri or postgresql.existingSecret"),
        ({"autoscaling": {"enabled": True}}, "set postgresql.uri"),
        (
            {"postgresql": DATABASE | {"existingSecret": "mine"}},
            "only one of postgresql",
        ),
        ({"auth": {"anonymous": True, "existingSecret": "mine"}}, "only one of auth"),
        (
            {"tls": {"enabled": False, "requireClientCertificate": True}},
            "need tls.enabled",
        ),
        (
            {
                "replicas": 2,
                "postgresql": DATABASE,
                "tls": {"requireClientCertificate": True},
            },
            "use tokens",
        ),
        (
            {
                "autoscaling": {"enabled": True, "minReplicas": 9},
                "postgresql": DATABASE,
            },
            "is above",
        ),
        ({"replicaCount": 3}, "replicaCount"),
        ({"postgresql": {"uri": "mysql://db"}}, "uri"),
    ],
)
def test_bad_values_are_refused(values, words):
    values = values | {"tls": {"existingSecret": "mine"} | values.get("tls", {})}
    result = helm("template", CHART, values=values, check=False)
    assert result.returncode != 0
    assert words in result.stderr


@pytest.mark.parametrize("name", VALUES)
def test_a_pod_has_either_a_data_directory_or_a_store(name):
    deployment = render(VALUES[name] | {"tls": {"enabled": False}})[
        "Deployment", "reflexd"
    ]["spec"]
    (container,) = deployment["template"]["spec"]["containers"]
    has_store = any(
        each["name"] == "REFLEXD_STORE" for each in container.get("env", [])
    )
    assert has_store != ("--data-dir=/var/lib/reflexd" in container["args"])
    # The store implies --require-steps, which several replicas need.
    assert has_store or deployment.get("replicas") == 1
