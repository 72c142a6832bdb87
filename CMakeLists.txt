cmake_minimum_required(VERSION 3.25)
project(streamcopy VERSION 0.4.0 LANGUAGES CXX)

option(STREAMCOPY_PYTHON "Build the Python bindings" OFF)
option(STREAMCOPY_TESTS "Build the C++ tests" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition
                    -fno-plt)

if(STREAMCOPY_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

# With CMAKE_UNITY_BUILD, each folder of a target is one translation unit.
function(unite_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${folder}")
  endforeach()
endfunction()

add_subdirectory(cpp)

if(STREAMCOPY_PYTHON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  unite_by_folder(_core ${binding_sources})
  target_include_directories(_core PRIVATE python/bindings cpp/src)
  target_link_libraries(_core PRIVATE streamcopy)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core LIBRARY DESTINATION .)
endif()
