cmake_minimum_required(VERSION 3.25)
project(streamcopy VERSION 0.1.0 LANGUAGES CXX)

option(STREAMCOPY_PYTHON "Build the Python bindings" OFF)
option(STREAMCOPY_TESTS "Build the C++ tests, which need GoogleTest" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)

if(STREAMCOPY_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

add_subdirectory(cpp)

if(STREAMCOPY_PYTHON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  target_link_libraries(_core PRIVATE streamcopy)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core LIBRARY DESTINATION .)
endif()
