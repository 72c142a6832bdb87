# Finds cuda.h (12.8 or later) and, if it is about, NVTX. Nothing is linked.
# Sets STREAMCOPY_CUDA_INCLUDE and STREAMCOPY_NVTX_INCLUDE.

function(streamcopy_accept_cuda_header result folder)
  file(STRINGS "${folder}/cuda.h" line REGEX "^#define CUDA_VERSION [0-9]+")
  string(REGEX MATCH "[0-9]+" version "${line}")
  if(NOT version OR version LESS 12080 OR NOT EXISTS "${folder}/cudaTypedefs.h")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT Python_EXECUTABLE)
  find_package(Python QUIET COMPONENTS Interpreter)
endif()
set(wheel_roots "")
if(Python_EXECUTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)))"
    OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
  foreach(folder IN LISTS python_path)
    list(APPEND wheel_roots "${folder}/nvidia/cu13" "${folder}/nvidia/cuda_runtime" "${folder}/nvidia/nvtx")
  endforeach()
endif()

# An isolated build's wheels move each time, so a remembered folder may be gone.
foreach(name STREAMCOPY_CUDA_INCLUDE STREAMCOPY_NVTX_INCLUDE)
  if(${name} AND NOT EXISTS "${${name}}")
    unset(${name} CACHE)
  endif()
endforeach()

set(cuda_roots ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH}
    ${wheel_roots} $ENV{CONDA_PREFIX} /usr/local/cuda /opt/cuda /usr)
set(cuda_suffixes include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include)
find_path(STREAMCOPY_CUDA_INCLUDE cuda.h PATHS ${cuda_roots} PATH_SUFFIXES ${cuda_suffixes}
          VALIDATOR streamcopy_accept_cuda_header NO_DEFAULT_PATH)
if(NOT STREAMCOPY_CUDA_INCLUDE)
  message(FATAL_ERROR "No cuda.h from CUDA 12.8 or later was found. "
                      "Run `pip install nvidia-cuda-runtime`, or set CUDA_HOME to a toolkit.")
endif()
find_path(STREAMCOPY_NVTX_INCLUDE nvtx3/nvToolsExt.h PATHS ${cuda_roots}
          PATH_SUFFIXES ${cuda_suffixes} NO_DEFAULT_PATH)
message(STATUS "streamcopy: CUDA headers in ${STREAMCOPY_CUDA_INCLUDE}")
