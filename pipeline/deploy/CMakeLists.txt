# Builds the library `tvmp`, and the examples. In your own project:
#   add_subdirectory(path/to/bundle tvmp)
#   target_link_libraries(app PRIVATE tvmp)
cmake_minimum_required(VERSION 3.18)
project(tvmp LANGUAGES CXX)

find_package(Threads REQUIRED)

add_library(tvmp STATIC cpp/archive.cc cpp/checksums.cc cpp/guards.cc cpp/gpus.cc cpp/machine.cc
                        cpp/model.cc cpp/probe.cc cpp/sequence.cc cpp/signature.cc)
set_target_properties(tvmp PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(tvmp PUBLIC cxx_std_17)
target_include_directories(tvmp PUBLIC cpp/include)
file(ARCHIVE_EXTRACT INPUT "${CMAKE_CURRENT_SOURCE_DIR}/third_party/include.zip"
     DESTINATION "${CMAKE_CURRENT_BINARY_DIR}/third_party")
target_include_directories(tvmp SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/third_party")
# TVM's other libraries are loaded at run time from the folder of this one.
target_link_libraries(tvmp PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}/lib/libtvm_ffi.so" Threads::Threads
                                   ${CMAKE_DL_LIBS})
# Loading reads every weight through this file, which is many times slower unoptimised.
set_source_files_properties(cpp/checksums.cc PROPERTIES COMPILE_OPTIONS -O2)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  add_executable(example cpp/example.cc cpp/npy.cc)
  target_link_libraries(example PRIVATE tvmp)
  add_executable(step_tokens cpp/step_tokens.cc)
  target_link_libraries(step_tokens PRIVATE tvmp)
  # So that a bundle which was built in its own build/ still runs after it is moved.
  set_target_properties(example step_tokens PROPERTIES BUILD_RPATH "$ORIGIN/../lib")
endif()
