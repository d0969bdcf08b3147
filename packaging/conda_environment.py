"""The conda environment of the portable build: its tools, libraries and licences."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

GLIBC = re.compile(r"(ld-linux[\w-]*|lib(c|dl|m|pthread|resolv|rt|util))\.so\.\d")
PUBLIC_DOMAIN = "blessing"  # SQLite's, which has no text to pass on.

# conda writes the environment's path into libraries. On a user's machine anyone
# might create that path, and OpenSSL would load its configuration and modules from
# there. So each is moved to a folder of root's. Of the two places for trusted
# certificates, Debian's family has the folder and Red Hat's has the file.
SYSTEM_PATHS = {
    "/ssl/certs": "/etc/ssl/certs",
    "/ssl/cert.pem": "/etc/pki/tls/cert.pem",
    "": "/opt/reflexd",
}


class Environment:
    def __init__(self, root: Path) -> None:
        self.root = root
        records = (json.loads(f.read_text()) for f in root.glob("conda-meta/*.json"))
        self.packages: dict[str, Any] = {record["name"]: record for record in records}

    def run(self, tool: str, *arguments: str | Path) -> str:
        return subprocess.check_output(
            [self.root / "bin" / tool, *arguments], text=True, env={"LC_ALL": "C"}
        )

    def binutil(self, tool: str, *arguments: str | Path) -> str:
        return self.run(f"x86_64-conda-linux-gnu-{tool}", *arguments)

    def libraries_of(self, programs: Iterable[Path]) -> set[str]:
        """The names of all that the loader opens for them, other than glibc."""
        found: set[str] = set()
        pending = list(programs)
        while pending:
            for name in self.run("patchelf", "--print-needed", pending.pop()).split():
                if name not in found and not GLIBC.fullmatch(name):
                    found.add(name)
                    pending.append(self.root / "lib" / name)
        return found

    def owner(self, library: str) -> str:
        file = str((self.root / "lib" / library).resolve().relative_to(self.root))
        return next(n for n, p in self.packages.items() if file in p["files"])

    def with_system_paths(self, library: str) -> bytes:
        def rewrite(match: re.Match[bytes]) -> bytes:
            text = match[0]
            for suffix, path in SYSTEM_PATHS.items():
                text = text.replace(bytes(self.root) + suffix.encode(), path.encode())
            assert len(text) <= len(match[0])
            return text.ljust(len(match[0]), b"\0")

        contents = (self.root / "lib" / library).read_bytes()
        return re.sub(re.escape(bytes(self.root)) + b"[^\0]*", rewrite, contents)

    def copy_licences(self, name: str, folder: Path) -> None:
        package = self.packages[name]
        downloaded = Path(package["extracted_package_dir"], "info/licenses")
        installed = [f for f in package["files"] if f.startswith("share/licenses/")]
        if downloaded.is_dir():
            shutil.copytree(downloaded, folder)
        elif installed:
            folder.mkdir(parents=True)
            for file in installed:
                shutil.copy(self.root / file, folder)
        elif package["license"] != PUBLIC_DOMAIN:
            sys.exit(
                f"the licence of {name} is not in {downloaded}; if conda's cache was "
                f"cleaned, remove {self.root} and run ./dev package again"
            )
