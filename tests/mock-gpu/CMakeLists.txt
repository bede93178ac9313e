# Builds the mock GPU as a backend's library, on the CPU code that llama-cpp-sys-2 has compiled.
cmake_minimum_required(VERSION 3.14)
project(mock_gpu CXX)

set(module ${CMAKE_CURRENT_SOURCE_DIR}/../../host/llama/shim/gpu)
include(${module}/interface.cmake)
find_library(cpu ggml-cpu PATHS ${LLAMA_BUILD}/lib ${LLAMA_BUILD}/lib64 NO_DEFAULT_PATH)
find_library(base ggml-base PATHS ${LLAMA_BUILD}/lib ${LLAMA_BUILD}/lib64 NO_DEFAULT_PATH)

# The second stands for a backend of another version of tapline.
foreach(name mock foreign)
    add_library(${name} MODULE mock.cpp ${module}/module.cpp)
    target_compile_features(${name} PRIVATE cxx_std_17)
    target_include_directories(${name} PRIVATE ${GGML_SOURCE}/include ${GGML_SOURCE}/src)
    target_compile_definitions(${name} PRIVATE TL_REGISTRY=mock_registry TL_INTERFACE="${TL_INTERFACE}")
    target_link_libraries(${name} PRIVATE ${cpu} ${base} pthread -Wl,--exclude-libs,ALL)
    set(TL_INTERFACE other)
endforeach()
