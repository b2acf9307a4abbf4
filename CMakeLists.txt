cmake_minimum_required(VERSION 3.20)
project(hvdlib LANGUAGES CXX)

option(HVDLIB_PYTHON "Build the Python module" ON)
option(HVDLIB_TESTS "Build the C++ tests" OFF)
option(HVDLIB_WERROR "Treat warnings as errors" OFF)
set(HVDLIB_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Each top folder is one translation unit. pybind11 is then compiled once, and the engine's many
# small calls are inlined.
set(CMAKE_UNITY_BUILD ON)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports an impossible overlap in `"text" + std::string`.
  add_compile_options(-Wno-restrict)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes a source that is included for a header, whose types should not be private.
  add_compile_options(-Wno-subobject-linkage)
endif()
if(HVDLIB_WERROR)
  add_compile_options(-Werror)
endif()
if(HVDLIB_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${HVDLIB_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  # GCC warns that ThreadSanitizer ignores fences. Ours only order reads of another process's memory.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${HVDLIB_SANITIZE})
endif()

find_package(Threads REQUIRED)
add_subdirectory(native/kernels)

# Names that are private to a file must differ within its top folder.
function(hvd_add_folder target folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/${folder}/*.cc)
  target_sources(${target} PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
endfunction()

add_library(hvd_engine STATIC)
foreach(layer common transport algorithms backends engine)
  hvd_add_folder(hvd_engine ${layer})
endforeach()
target_link_libraries(hvd_engine PUBLIC hvd_kernels Threads::Threads ${CMAKE_DL_LIBS})

if(HVDLIB_PYTHON)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS)
  hvd_add_folder(_native bindings)
  target_link_libraries(_native PRIVATE hvd_engine)
  install(TARGETS _native LIBRARY DESTINATION hvdlib)
endif()

if(HVDLIB_TESTS)
  enable_testing()
  add_executable(hvd_tests)
  hvd_add_folder(hvd_tests tests)
  # Its using-directives would reach the files after it.
  set_source_files_properties(native/tests/kernels_test.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(hvd_tests PRIVATE hvd_engine)
  add_test(NAME native COMMAND hvd_tests)
  set_tests_properties(native PROPERTIES TIMEOUT 600)
endif()
