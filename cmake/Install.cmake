# The C and C++ package. A wheel takes the component "python" alone, and so none of this.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Before 1.0 a minor release may change the C++ ABI. The Python module's private copy has a name of its own,
# so that it is never taken for an installed one.
if(NOT TOLVA_PYTHON)
  set_target_properties(tolva PROPERTIES VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

install(TARGETS tolva EXPORT tolva LIBRARY INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tolva)
install(EXPORT tolva NAMESPACE tolva:: FILE tolvaConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tolvaConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tolvaConfigVersion.cmake DESTINATION ${package_folder})

# Paths are relative to the file, so that `cmake --install --prefix` and a moved package both work.
file(RELATIVE_PATH pkgconfig_to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tolva.pc.in tolva.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tolva.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
