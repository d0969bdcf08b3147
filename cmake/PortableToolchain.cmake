# The portable build takes its compiler, glibc and every library from the
# conda-forge environment that `./dev` makes from packaging/conda-packages.txt.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH repository)
set(environment "${repository}/.tools/portable")
set(target x86_64-conda-linux-gnu)

set(CMAKE_C_COMPILER "${environment}/bin/${target}-gcc")
set(CMAKE_CXX_COMPILER "${environment}/bin/${target}-g++")
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
set(ENV{CUDAHOSTCXX} "${CMAKE_CXX_COMPILER}")

# The distribution's libraries need a newer glibc, so none of them may be found.
set(CMAKE_PREFIX_PATH "${environment}")
set(CMAKE_SYSTEM_PREFIX_PATH "${environment}/${target}/sysroot/usr")
set(CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)
set(ENV{PKG_CONFIG_PATH} "")
set(ENV{PKG_CONFIG_LIBDIR} "${environment}/lib/pkgconfig")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-Wl,-rpath-link,\"${environment}/lib\"")

# glibc's iconv loads UTF-16 from files that a small system may lack.
set(Iconv_IS_BUILT_IN OFF)

# Its Protobuf deprecates RepeatedField::Resize for a name that Debian's lacks.
set(CMAKE_CXX_FLAGS_INIT -Wno-deprecated-declarations)
