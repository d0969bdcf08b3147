add_subdirectory(cpp)
add_subdirectory(load)
add_subdirectory(cli)
