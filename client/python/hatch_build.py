"""Generates the package reflexd.v1, and compiles the extension, for a wheel.

protoc's own Python code refuses any protobuf or grpcio that is older than itself,
and imports a top-level `reflex`, which on PyPI is another project. So protoc gives
only the descriptors and the type stubs, and the few lines around them are made here.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2
from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NOTICE = "# Generated from proto/reflex/v1. Do not edit.\n"

EXTENSION = "_mailbox.abi3.so"

MESSAGES = """\
from google.protobuf import descriptor_pool as _pool
from google.protobuf.internal import builder as _builder

{imports}

DESCRIPTOR = _pool.Default().AddSerializedFile({descriptor!r})
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
"""

METHOD = """\
        self.{name}: {api}.{kind}MultiCallable[{request}, {response}] = channel.{maker}(
            "/{service}/{name}", {request}.SerializeToString, {response}.FromString
        )
"""


def module_of(proto_path: str) -> str:
    module = proto_path.removesuffix(".proto").replace("/", ".") + "_pb2"
    return module.replace("reflex.v1.", "reflexd.v1.")


def public_names(file: descriptor_pb2.FileDescriptorProto) -> Iterator[str]:
    yield from (message.name for message in file.message_type)
    for enum in file.enum_type:
        yield enum.name
        yield from (value.name for value in enum.value)


def stub_class(
    name: str, api: str, service: descriptor_pb2.ServiceDescriptorProto
) -> str:
    text = f"\nclass {name}:\n    def __init__(self, channel: {api}.Channel) -> None:\n"
    for method in service.method:
        sides = [
            "stream" if streams else "unary"
            for streams in (method.client_streaming, method.server_streaming)
        ]
        text += METHOD.format(
            api=api,
            service=f"reflex.v1.{service.name}",
            name=method.name,
            kind="".join(side.title() for side in sides),
            maker="_".join(sides),
            request=method.input_type.removeprefix(".reflex.v1."),
            response=method.output_type.removeprefix(".reflex.v1."),
        )
    return text


def package_index(files: Sequence[descriptor_pb2.FileDescriptorProto]) -> str:
    text = '"""The messages, enums and raw stubs of the protocol reflex.v1."""\n'
    text += "from __future__ import annotations\nimport grpc\n"
    names: list[str] = []
    for file in files:
        own = list(public_names(file))
        text += f"from {module_of(file.name)} import {', '.join(own)}\n"
        names += own
    for service in (service for file in files for service in file.service):
        for prefix, api in (("", "grpc"), ("Async", "grpc.aio")):
            names.append(f"{prefix}{service.name}Stub")
            text += stub_class(names[-1], api, service)
    return text + f"\n__all__ = {names!r}\n"


def generate(proto_root: Path, package: Path) -> None:
    shutil.rmtree(package, ignore_errors=True)
    package.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        descriptors = Path(scratch, "descriptors")
        arguments = [
            "protoc",
            f"-I{proto_root}",
            f"-I{resources.files('grpc_tools') / '_proto'}",
            f"--descriptor_set_out={descriptors}",
            f"--pyi_out={scratch}",
            *sorted(str(path) for path in proto_root.glob("reflex/v1/*.proto")),
        ]
        if protoc.main(arguments) != 0:
            raise RuntimeError(f"protoc could not compile the files in {proto_root}")
        files = descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes())
        for stub in Path(scratch).glob("reflex/v1/*.pyi"):
            text = stub.read_text().replace("from reflex.v1", "from reflexd.v1")
            (package / stub.name).write_text(NOTICE + text)
    for file in files.file:
        text = MESSAGES.format(
            imports="\n".join(f"import {module_of(d)}" for d in file.dependency),
            descriptor=file.SerializeToString(),
        )
        (package / f"{Path(file.name).stem}_pb2.py").write_text(NOTICE + text)
    (package / "__init__.py").write_text(NOTICE + package_index(files.file))


def compile_extension(root: Path, origin: Path, output: Path) -> bool:
    """Returns False if this computer cannot, and the client then uses only gRPC."""
    output.unlink(missing_ok=True)
    if sys.platform != "linux" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return False
    command = [
        # The C driver, so that it is not linked with the C++ library.
        *shlex.split(os.environ.get("CC", "cc")),
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        *("-fno-exceptions", "-fno-threadsafe-statics", "-pthread"),
        "-DPy_LIMITED_API=0x030A0000",
        f"-I{origin}",
        f"-I{sysconfig.get_path('include')}",
        str(root / "extension/mailbox.cc"),
        f"-o{output}",
    ]
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as failure:
        print(f"building without shared memory: {failure}", file=sys.stderr)
        return False
    return True


class ProtocolHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # An sdist carries its own copy of what it needs from the repository.
        origin = root if (root / "proto").is_dir() else root.parents[1]
        self.scratch = tempfile.TemporaryDirectory()
        include = build_data["force_include"]
        if self.target_name == "sdist":
            for name in ("proto/reflex", "proto/shared_memory", "LICENSE"):
                include[str(origin / name)] = name
        elif version == "editable":
            generate(origin / "proto", root / "src/reflexd/v1")
            compile_extension(root, origin, root / "src/reflexd" / EXTENSION)
        else:
            package = Path(self.scratch.name, "v1")
            generate(origin / "proto", package)
            include[str(package)] = "reflexd/v1"
            build_data["extra_metadata"][str(origin / "LICENSE")] = "LICENSE"
            extension = Path(self.scratch.name, EXTENSION)
            if compile_extension(root, origin, extension):
                include[str(extension)] = f"reflexd/{EXTENSION}"
                platform = sysconfig.get_platform().replace("-", "_")
                build_data.update(pure_python=False, tag=f"cp310-abi3-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact: str) -> None:
        self.scratch.cleanup()
