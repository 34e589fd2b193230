cmake_minimum_required(VERSION 3.18)
project(warmpod_native LANGUAGES CXX)

option(WARMPOD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE module.cpp batch.cpp json_ids.cpp table.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
if(WARMPOD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -O1 -g -D_GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE ${sanitizers})
endif()
install(TARGETS _native LIBRARY DESTINATION warmpod_indexer)
