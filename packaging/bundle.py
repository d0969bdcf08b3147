"""Gathers the portable build into a folder that runs anywhere with glibc 2.28.

usage: bundle.py ENVIRONMENT BUILD FOLDER

FOLDER gets the programs in bin/, every library that they need other than glibc in
lib/, and the licences in share/doc/. It has no links, because a wheel cannot.
"""

import shutil
import sys
from pathlib import Path

from conda_environment import Environment
from runtime_versions import drop_new_versions, symbols_with_two_meanings

CUDA_MODULE = "lib/libreflexd_cuda.so"

# Their code is compiled into the programs, so no library file leads to them.
HEADER_PACKAGES = (
    "cli11",
    "fmt",
    "libboost-headers",
    "libhwy",
    "msgpack-cxx",
    "nlohmann_json",
    "xxhash",
)

NOTICE = """\
Reflexd is under the licence in LICENSE. It comes with the packages below, from
conda-forge, whose licences are in licenses/. Their libraries in lib/ are stripped
and have their paths and symbol versions edited. You may replace them. Each package
holds its recipe, which names its source code: see https://anaconda.org/conda-forge/NAME.

"""
CUDA_NOTICE = f"""
{CUDA_MODULE} contains NVIDIA's CUDA runtime, under the licence of the
CUDA Toolkit: https://docs.nvidia.com/cuda/eula/
"""


def write_licences(environment: Environment, libraries: set[str], bundle: Path) -> None:
    folder = bundle / "share/doc/reflexd"
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "LICENSE", folder)
    notice = NOTICE
    for name in sorted({*map(environment.owner, libraries), *HEADER_PACKAGES}):
        environment.copy_licences(name, folder / "licenses" / name)
        notice += "{name} {version} {build}: {license}\n".format_map(
            environment.packages[name]
        )
    # GCC's packages hold only their exception to the GPL. The linker's has the GPL.
    linker = environment.packages["ld_impl_linux-64"]["extracted_package_dir"]
    shutil.copy(Path(linker, "info/licenses/COPYING3"), folder / "licenses/GPL-3.0")
    if (bundle / CUDA_MODULE).exists():
        notice += CUDA_NOTICE
    (folder / "NOTICE").write_text(notice)


def make_bundle(environment: Environment, build: Path, bundle: Path) -> None:
    own = ["bin/reflexd", "bin/reflexctl", "lib/libreflexd_websocket.so"]
    if (build / CUDA_MODULE).exists():
        own.append(CUDA_MODULE)
    libraries = environment.libraries_of(build / file for file in own)

    shutil.rmtree(bundle, ignore_errors=True)
    for folder in ("bin", "lib"):
        (bundle / folder).mkdir(parents=True)
    for file in own:
        shutil.copy(build / file, bundle / file)
    for name in libraries:
        (bundle / "lib" / name).write_bytes(environment.with_system_paths(name))
    unsafe = symbols_with_two_meanings(environment)
    for binary in bundle.glob("*/*"):
        environment.binutil("strip", "--strip-unneeded", binary)
        drop_new_versions(environment, binary, unsafe)
        # Unlike a RUNPATH, an RPATH outranks the LD_LIBRARY_PATH that ROS sets.
        rpath = "$ORIGIN/../lib" if binary.parent.name == "bin" else "$ORIGIN"
        environment.run("patchelf", "--force-rpath", "--set-rpath", rpath, binary)
    write_licences(environment, libraries, bundle)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    root, build, bundle = (Path(argument).resolve() for argument in sys.argv[1:])
    make_bundle(Environment(root), build, bundle)
