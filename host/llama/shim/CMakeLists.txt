cmake_minimum_required(VERSION 3.14)
project(tapline_shim C CXX)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(GGML_SOURCE ${LLAMA_SOURCE}/ggml)
include_directories(SYSTEM ${LLAMA_SOURCE}/include ${GGML_SOURCE}/include ${GGML_SOURCE}/src)

add_library(tapline_shim STATIC
    shim.cpp adapter.cpp backend.cpp cells.cpp draft.cpp head.cpp kernel.cpp memory.cpp multiply.cpp
    plain_product.cpp snapshot.cpp tools.cpp transfer.cpp window.cpp)
if(TL_MEDIA)
    target_sources(tapline_shim PRIVATE media.cpp)
    target_compile_definitions(tapline_shim PRIVATE TL_MEDIA)
endif()
# They use private members of llama_context and llama_kv_cache.
set_property(SOURCE head.cpp multiply.cpp window.cpp PROPERTY COMPILE_OPTIONS -fno-access-control)
target_compile_options(tapline_shim PRIVATE -Wall -Wextra)
target_include_directories(tapline_shim SYSTEM PRIVATE
    ${LLAMA_SOURCE}/src
    ${LLAMA_SOURCE}/common
    ${LLAMA_SOURCE}/vendor
    ${LLAMA_SOURCE}/tools/mtmd)

include(gpu/interface.cmake)
target_compile_definitions(tapline_shim PRIVATE TL_INTERFACE="${TL_INTERFACE}")

add_subdirectory(cpu)
install(TARGETS tapline_shim tapline_cpu ARCHIVE DESTINATION lib)
