# What `cmake --install` puts in place, and the Debian package of the same.
# Folders are not GNUInstallDirs': reflexd finds its modules at ../lib.

include(CMakePackageConfigHelpers)

set(config_folder lib/cmake/reflexd)
set_target_properties(reflexd_client PROPERTIES EXPORT_NAME client)
set_target_properties(reflexd_proto PROPERTIES EXPORT_NAME proto)
install(TARGETS reflexd_client reflexd_proto EXPORT reflexd
        ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY client/cpp/include/reflexd DESTINATION include)
install(DIRECTORY "${PROJECT_BINARY_DIR}/proto/proto/reflex" DESTINATION include
        FILES_MATCHING PATTERN "*.h")
install(DIRECTORY proto/reflex/v1 DESTINATION include/reflex)
install(EXPORT reflexd NAMESPACE reflexd:: FILE reflexd-targets.cmake
        DESTINATION ${config_folder})
configure_file(cmake/reflexd-config.cmake.in reflexd-config.cmake @ONLY)
write_basic_package_version_file(reflexd-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/reflexd-config.cmake"
              "${PROJECT_BINARY_DIR}/reflexd-config-version.cmake"
        DESTINATION ${config_folder})
install(FILES LICENSE DESTINATION share/doc/reflexd RENAME copyright)

if(REFLEXD_CLIENT_ONLY)
  return()
endif()

install(TARGETS reflexd reflexctl RUNTIME DESTINATION bin)
if(REFLEXD_HAVE_CUDA)
  install(TARGETS reflexd_cuda_module LIBRARY DESTINATION lib)
endif()
if(REFLEXD_HAVE_WEBSOCKET)
  install(TARGETS reflexd_websocket_module LIBRARY DESTINATION lib)
endif()
install(FILES deploy/systemd/reflexd.service DESTINATION lib/systemd/system)
install(FILES deploy/systemd/sysusers.conf DESTINATION lib/sysusers.d
        RENAME reflexd.conf)
install(FILES deploy/systemd/reflexd.env DESTINATION share/reflexd)

set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_CONTACT "The Reflexd project" CACHE STRING
    "The package's Maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "gRPC server for robot policies")
set(CPACK_PACKAGE_DESCRIPTION
    "The server reflexd, its command-line client reflexctl, a systemd unit and
the C++ client library.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# The CUDA module opens NVIDIA's libraries at run time, so they are not found.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "cmake, libabsl-dev, libgrpc++-dev, libprotobuf-dev")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(script postinst prerm)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA
       "${PROJECT_SOURCE_DIR}/deploy/debian/${script}")
endforeach()
include(CPack)
