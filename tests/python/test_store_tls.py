"""PostgreSQL behind a relay that writes TLS records of 16 KiB."""

import pytest

import reflexd
from harness import CARTPOLE, wait_for
from reflexd import v1
from tls_relay import tls_relay

MODEL = b'{"inputs": [{"shape": [1]}], "layers": [{"type": "standardize"}], "seed": 1}'


@pytest.fixture
def relayed(database, tmp_path):
    """A new database's URI: the direct one, and the one through the relay."""
    direct = database.create()
    with tls_relay(tmp_path, database.port) as port:
        through = direct.replace(f":{database.port}/", f":{port}/")
        yield direct, f"{through}?sslmode=require&gssencmode=disable"


def test_a_new_replica_reads_a_long_list_of_versions(relayed, serve):
    direct, through = relayed
    # Many short rows, so that libpq has no cause to enlarge its buffer.
    name, versions = "m" * 60, 90
    first = serve("--store", direct, "--drain=0s")
    with reflexd.Client(first.address) as client:
        client.models.upload(name, MODEL, settings=v1.ModelSettings(keep_versions=0))
        for _ in range(versions - 1):
            client.models.upload(name, MODEL)
    second = serve("--store", through, "--drain=0s")
    with reflexd.Client(second.address, retry_for=0) as client:
        assert client.models.upload(name, MODEL).version == versions + 1
        assert len(client.models.get(name).versions) == versions + 1


def test_a_change_arrives_behind_a_burst_of_notifications(database, relayed, serve):
    first, second = (serve("--store", uri, "--drain=0s") for uri in relayed)
    database.sql(
        relayed[0],
        "SELECT pg_notify('reflexd', '/padding' || repeat(n::text, 99)) "
        "FROM generate_series(1, 100) AS n",
    )
    first.ctl("upload", "m", CARTPOLE)
    with reflexd.Client(second.address) as client:
        assert wait_for("the model", client.models.list)[0].name == "m"
