"""Keeps a binary from asking the system for a newer C++ runtime than manylinux has.

The bundle brings its own libstdc++ and libgcc_s, but auditwheel counts every
versioned reference to them as a demand on the system. So references to their newer
symbols lose their versions, and the loader binds each to the default version in the
bundled library, which is the one that the linker chose. glibc's stay as they are.
"""

import re
import struct
import sys
from pathlib import Path

from conda_environment import Environment

# The oldest version in each series, and the newest that manylinux_2_28 allows.
SERIES = {
    "GLIBCXX": ("GLIBCXX_3.4", (3, 4, 24)),
    "CXXABI": ("CXXABI_1.3", (1, 3, 11)),
    "GCC": ("GCC_3.0", (7, 0, 0)),
}


def stand_in(version: str) -> str | None:
    """The oldest version of its series if this one is too new, and otherwise None."""
    match = re.fullmatch(r"(GLIBCXX|CXXABI|GCC)_([\d.]+)", version)
    if match is None:
        return None
    oldest, newest = SERIES[match[1]]
    return oldest if tuple(map(int, match[2].split("."))) > newest else None


def elf_hash(name: str) -> int:
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ ((value >> 24) & 0xF0)) & 0x0FFFFFFF
    return value


def symbols_with_two_meanings(environment: Environment) -> set[str]:
    """Without a version, the loader would bind these to an outdated definition."""
    runtime = (
        environment.root / "lib" / n for n in ("libstdc++.so.6", "libgcc_s.so.1")
    )
    defined = environment.binutil("nm", "--dynamic", "--defined-only", *runtime)
    return set(re.findall(r" (\w+)@(?:GLIBCXX_3\.4|GCC_3\.0)$", defined, re.M))


def drop_new_versions(environment: Environment, binary: Path, unsafe: set[str]) -> None:
    wanted = environment.binutil("nm", "--dynamic", "--undefined-only", binary)
    symbols = {s for s, v in re.findall(r" (\w+)@(\S+)", wanted) if stand_in(v)}
    if symbols & unsafe:
        sys.exit(f"{binary} needs the versions of {symbols & unsafe}; use an older GCC")
    if symbols:
        flags = (
            word for s in sorted(symbols) for word in ("--clear-symbol-version", s)
        )
        environment.run("patchelf", *flags, binary)

    # patchelf leaves the versions in the table of what the file needs.
    report = environment.binutil("readelf", "--wide", "-S", "--version-info", binary)
    offsets = dict(re.findall(r"\] (\S+) +\w+ +\w+ (\w+)", report))
    needs = report.partition("Version needs section")[2]
    contents = bytearray(binary.read_bytes())
    for position, version in re.findall(r"0x(\w+): +Name: (\S+)", needs):
        if oldest := stand_in(version):
            # An Elf64_Vernaux starts with the name's hash, and has its offset at 8.
            entry = int(offsets[".gnu.version_r"], 16) + int(position, 16)
            struct.pack_into("<I", contents, entry, elf_hash(oldest))
            (name,) = struct.unpack_from("<I", contents, entry + 8)
            start = int(offsets[".dynstr"], 16) + name
            struct.pack_into(f"{len(version)}s", contents, start, oldest.encode())
    binary.write_bytes(contents)
