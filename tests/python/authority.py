"""Certificates for tests, made by the openssl program."""

from harness import run, tool


class Authority:
    def __init__(self, folder, name):
        self.folder = folder
        self.cert, self.key = self._make(name, "basicConstraints=critical,CA:TRUE")

    def issue(self, name, alternative="DNS:localhost,IP:127.0.0.1"):
        """Returns the paths of a certificate and its key."""
        return self._make(
            name,
            "basicConstraints=CA:FALSE",
            *("-addext", f"subjectAltName={alternative}"),
            *("-CA", self.cert, "-CAkey", self.key),
        )

    def _make(self, name, constraints, *options):
        cert, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        run(
            *(tool("openssl"), "req", "-x509", "-nodes", "-days", "2"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-config", "/dev/null", "-subj", f"/CN={name}", "-addext", constraints),
            *("-out", cert, "-keyout", key, *options),
        )
        return cert, key
