# Builds one of ggml's GPU backends as a library that tapline loads at run time. It needs no Rust:
#
#   cmake -S . -B build -DGGML_SOURCE=PATH/ggml -DTL_BACKEND=cuda && cmake --build build --parallel
cmake_minimum_required(VERSION 3.18)
project(tapline_gpu C CXX)

if(TL_BACKEND STREQUAL cuda)
    set(GGML_CUDA ON CACHE BOOL "")
    set(GGML_CUDA_GRAPHS ON CACHE BOOL "")
    set(GGML_CUDA_NCCL OFF CACHE BOOL "")
    set(registry ggml_backend_cuda_reg)
    find_package(CUDAToolkit REQUIRED)
    if(TL_CUDA_VERSION AND NOT CUDAToolkit_VERSION_MAJOR EQUAL TL_CUDA_VERSION)
        message(FATAL_ERROR "The wheel depends on the libraries of CUDA ${TL_CUDA_VERSION}, and the toolkit is ${CUDAToolkit_VERSION}")
    endif()
elseif(TL_BACKEND STREQUAL vulkan)
    set(GGML_VULKAN ON CACHE BOOL "")
    set(registry ggml_backend_vk_reg)
else()
    message(FATAL_ERROR "TL_BACKEND must be cuda or vulkan")
endif()

foreach(option BUILD_SHARED_LIBS GGML_CPU GGML_NATIVE GGML_OPENMP GGML_ALL_WARNINGS)
    set(${option} OFF CACHE BOOL "")
endforeach()
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_subdirectory(${GGML_SOURCE} ggml EXCLUDE_FROM_ALL)

set(library tapline-${TL_BACKEND})
add_library(${library} MODULE module.cpp)
include(interface.cmake)
target_compile_definitions(${library} PRIVATE TL_INTERFACE="${TL_INTERFACE}" TL_REGISTRY=${registry})
target_link_libraries(${library} PRIVATE ggml-${TL_BACKEND} ggml-base)
target_link_options(${library} PRIVATE -s LINKER:--exclude-libs,ALL LINKER:--no-undefined)

# CMake's own search path can end in an empty entry, which means the working folder. It can also
# hold the toolkit's stubs, which would hide the driver. So only CUDA's libraries are named.
set_target_properties(${library} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
if(GGML_CUDA)
    get_filename_component(toolkit ${CUDA_cublas_LIBRARY} DIRECTORY)
    # A wheel says where cuBLAS and CUDA's runtime will be.
    if(NOT TL_CUDA_LIBRARIES)
        set(TL_CUDA_LIBRARIES ${toolkit})
    endif()
    set_target_properties(${library} PROPERTIES INSTALL_RPATH ${TL_CUDA_LIBRARIES})
endif()
install(TARGETS ${library} LIBRARY DESTINATION lib)
