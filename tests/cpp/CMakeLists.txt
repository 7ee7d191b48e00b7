find_package(GTest REQUIRED)

add_subdirectory(../standin standin)

# One program per folder, linked to the library's objects so that it reaches what is not exported.
file(GLOB folders CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  if(NOT sources)
    continue()
  endif()
  add_executable(test_${folder} ${sources} ${tolva_objects})
  target_include_directories(test_${folder} PRIVATE . ..)
  target_compile_definitions(test_${folder} PRIVATE STANDIN_LIBRARY="$<TARGET_FILE:tolva_standin>")
  add_dependencies(test_${folder} tolva_standin)
  target_compile_options(test_${folder} PRIVATE -O0)
  target_link_libraries(test_${folder} PRIVATE tolva_internal GTest::gtest_main ${tolva_system_libraries})
  add_test(NAME ${folder} COMMAND test_${folder})
endforeach()
