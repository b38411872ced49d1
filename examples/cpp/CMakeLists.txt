cmake_minimum_required(VERSION 3.22)
project(farspan_example LANGUAGES CXX)

find_package(farspan REQUIRED COMPONENTS mpi)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE farspan::mpi)
