"""A real PostgreSQL server for tests."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import PATIENCE, free_port, run, tool, wait_for

PASSWORD = "s3cret-of-the-database"


def _programs():
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return (packaged[-1] if packaged else tool("initdb")).parent


class Database:
    def __init__(self, folder):
        self.port = free_port()
        self.process = None
        self._bin, self._folder, self._count = _programs(), folder, 0
        self._as_user = []
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            # Popen's `user` would fork, which gRPC's busy threads may not survive.
            self._as_user = ["setpriv", "--reuid=nobody", "--clear-groups"]
            shutil.chown(folder, "nobody")
        run(
            *(*self._as_user, self._bin / "initdb", "--no-sync"),
            *("--username=robots", "--auth=password"),
            *("--pwfile=password", "--locale=C", "--encoding=UTF8", "data"),
            cwd=folder,
        )

    def start(self):
        options = [f"port={self.port}", "listen_addresses=127.0.0.1"]
        options += ["unix_socket_directories=", "fsync=off", "shared_buffers=16MB"]
        command = [*self._as_user, self._bin / "postgres", "-D", "data"]
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [*command, *(f"--{o}" for o in options)],
                cwd=self._folder,
                stderr=log,
            )
        wait_for("PostgreSQL", lambda: self.sql(self.uri(), "SELECT 1", check=False))

    def stop(self):
        """Without a checkpoint, as in a crash."""
        self.signal_all(signal.SIGCONT)
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(PATIENCE)
        self.process = None

    def signal_all(self, how):
        """Signals the server and then its backends."""
        pid = self.process.pid
        os.kill(pid, how)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if stat.read_text().rpartition(")")[2].split()[1] == str(pid):
                    os.kill(int(stat.parent.name), how)

    def uri(self, name="postgres"):
        return f"postgresql://robots:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def create(self):
        """Returns the URI of a new, empty database."""
        self._count += 1
        self.sql(self.uri(), f"CREATE DATABASE test{self._count}")
        return self.uri(f"test{self._count}")

    def dump(self, uri):
        """As statements that `sql` takes."""
        flags = "--inserts", "--no-owner", "--no-privileges"
        lines = run(self._bin / "pg_dump", *flags, uri).stdout.splitlines(keepends=True)
        return "".join(
            line for line in lines if not line.startswith(("--", "\\", "\n"))
        )

    def psql(self, uri, **options):
        """A session that stays open."""
        return subprocess.Popen([self._bin / "psql", "-XAtq", uri], **options)

    def sql(self, uri, statement, **options):
        return run(
            self._bin / "psql", "-XAtc", statement, uri, **options
        ).stdout.strip()


@contextlib.contextmanager
def running_database():
    # Not pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="reflexd-postgres-") as folder:
        database = Database(Path(folder))
        try:
            database.start()
            yield database
        finally:
            if database.process is not None:
                database.stop()
