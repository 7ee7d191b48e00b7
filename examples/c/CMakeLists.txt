cmake_minimum_required(VERSION 3.22)
project(tolva_example LANGUAGES C)

find_package(tolva 0.1 REQUIRED)

add_executable(example main.c)
set_target_properties(example PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(example PRIVATE tolva::tolva)
