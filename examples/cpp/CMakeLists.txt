cmake_minimum_required(VERSION 3.22)
project(tolva_example LANGUAGES CXX)

find_package(tolva 0.1 REQUIRED)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE tolva::tolva)
