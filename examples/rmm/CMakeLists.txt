# ci/rmm_example.sh builds this against the librmm wheel. With an installed toolkit and RMM,
# `find_package(rmm)` and `rmm::rmm` take the place of the paths below.
cmake_minimum_required(VERSION 3.25)
project(rmm_example LANGUAGES CXX)

find_package(streamcopy CONFIG REQUIRED)

find_path(RMM_INCLUDE rmm/device_buffer.hpp REQUIRED)
find_path(CCCL_INCLUDE cuda/stream_ref HINTS "${RMM_INCLUDE}/rapids" NO_DEFAULT_PATH REQUIRED)
find_path(LOGGER_INCLUDE rapids_logger/logger.hpp REQUIRED)
find_path(RUNTIME_INCLUDE cuda_runtime_api.h REQUIRED)
find_library(RMM_LIBRARY rmm PATH_SUFFIXES lib64 REQUIRED)
find_library(LOGGER_LIBRARY rapids_logger PATH_SUFFIXES lib64 REQUIRED)
find_library(RUNTIME_LIBRARY NAMES cudart libcudart.so.13 PATH_SUFFIXES lib64 REQUIRED)

add_executable(rmm_example main.cpp)
target_include_directories(rmm_example SYSTEM PRIVATE
                           ${RMM_INCLUDE} ${CCCL_INCLUDE} ${LOGGER_INCLUDE} ${RUNTIME_INCLUDE})
target_link_libraries(rmm_example PRIVATE
                      streamcopy::streamcopy ${RMM_LIBRARY} ${LOGGER_LIBRARY} ${RUNTIME_LIBRARY})
