# The library tapline_cpu: ggml's CPU backend and our kernels, compiled for several instruction sets.
#
# Each such variant is linked into one object whose symbols are all local, but for a table of its functions.
# dispatch.cpp defines those functions once more, as jumps into the best variant that the CPU can run. So the
# copy of the backend that llama-cpp-sys-2 builds, for one instruction set, is never linked.

set(kernels
    attention.cpp blocked_attention.cpp listed_attention.cpp gelu.cpp
    product.cpp float_product.cpp bf16_product.cpp integer_product.cpp codes.cpp panel.cpp)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "-ffp-contract=fast;-Wall;-Wextra;-Wno-psabi")
include_directories(.. ${CMAKE_CURRENT_BINARY_DIR})
set(avx2 -msse4.2 -mavx -mavx2 -mfma -mf16c -mbmi2)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(architecture x86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    set(architecture arm)
endif()

# Elsewhere, as on macOS, llama-cpp-sys-2's backend serves, with our kernels for the same instruction set.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT architecture)
    add_library(tapline_cpu STATIC fixed.cpp ${kernels})
    if(architecture STREQUAL x86)
        target_compile_options(tapline_cpu PRIVATE ${avx2})
    endif()
    return()
endif()

set(backend ${GGML_SOURCE}/src/ggml-cpu)
set(sources
    ggml-cpu.c ggml-cpu.cpp binary-ops.cpp ops.cpp quants.c repack.cpp traits.cpp unary-ops.cpp vec.cpp
    amx/amx.cpp amx/mmq.cpp llamafile/sgemm.cpp tiled/tiled.cpp tiled/tiled-kernel.cpp
    arch/${architecture}/quants.c arch/${architecture}/repack.cpp)
list(TRANSFORM sources PREPEND ${backend}/)
list(APPEND sources ${kernels})
include_directories(SYSTEM ${backend})
if(architecture STREQUAL x86)
    set_source_files_properties(${backend}/ggml-cpu.c PROPERTIES COMPILE_OPTIONS "-include;${CMAKE_CURRENT_SOURCE_DIR}/waiting.h")
endif()
add_compile_definitions(_GNU_SOURCE _XOPEN_SOURCE=600 GGML_USE_CPU_REPACK GGML_USE_LLAMAFILE)
# objcopy cannot make GCC's unique symbols local.
add_compile_options($<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CXX_COMPILER_ID:GNU>>:-fno-gnu-unique>)

# functions.inc lists all of ggml-cpu.h, since programs may call any of it through `tapline::llama::sys`.
file(READ ${GGML_SOURCE}/include/ggml-cpu.h header)
string(REGEX MATCHALL "GGML_BACKEND_API[^(;]*\\(" functions "${header}")
list(TRANSFORM functions REPLACE "^.*[ *](ggml_[a-z0-9_]+) *\\($" "\\1")
list(REMOVE_ITEM functions ggml_threadpool_get_n_threads) # Declared, but defined nowhere.
list(APPEND functions tl_attention_kernel tl_gelu_kernel tl_product_kernel)
list(TRANSFORM functions REPLACE "(.+)" "TL_FUNCTION(\\1)")
list(JOIN functions "\n" functions)
file(GENERATE OUTPUT functions.inc CONTENT "${functions}\n")
add_library(table OBJECT table.cpp)

add_library(tapline_cpu STATIC dispatch.cpp)
include(CheckCXXSourceCompiles)

# variant(NAME FLAGS ... [TRY INSTRUCTION] [EXTENDS VARIANT WHERE REGEX])
#
# One that extends another compiles only the sources that match REGEX, and takes the other's objects for the rest.
# A variant is left out if the compiler is too old for its flags, or the assembler for its instruction.
function(variant name)
    cmake_parse_arguments(PARSE_ARGV 1 its "" "EXTENDS;WHERE;TRY" "FLAGS")
    string(MAKE_C_IDENTIFIER ${name} id)
    string(MAKE_C_IDENTIFIER "${its_EXTENDS}" parent)
    set(flags ${flags_${parent}} ${its_FLAGS})
    set(flags_${id} ${flags} PARENT_SCOPE)
    list(JOIN flags " " CMAKE_REQUIRED_FLAGS)
    check_cxx_source_compiles("int main() { asm(\"${its_TRY}\"); }" can_assemble_${id})
    if(NOT can_assemble_${id} OR (its_EXTENDS AND NOT can_assemble_${parent}))
        return()
    endif()

    foreach(source ${sources})
        string(REGEX MATCH "[^/]+/[^/]+$" part ${source})
        string(MAKE_C_IDENTIFIER ${part} part)
        set(library ${library_${parent}_${part}})
        if(its_EXTENDS)
            file(STRINGS ${source} matches REGEX ${its_WHERE})
        endif()
        if(NOT its_EXTENDS OR matches)
            set(library ${id}_${part})
            add_library(${library} OBJECT ${source})
            target_compile_options(${library} PRIVATE ${flags})
        endif()
        set(library_${id}_${part} ${library} PARENT_SCOPE)
        list(APPEND libraries ${library})
        list(APPEND objects $<TARGET_OBJECTS:${library}>)
    endforeach()

    # Without their groups, inline functions are not merged with those of another instruction set. The table is kept
    # under both names, since GNU's objcopy renames it first and LLVM's last.
    add_custom_command(OUTPUT ${id}.o
        COMMAND ${CMAKE_LINKER} -r -o ${id}.linked ${objects} $<TARGET_OBJECTS:table>
        COMMAND ${CMAKE_OBJCOPY} --remove-section .group --redefine-sym tl_table=tl_table_${id}
                --keep-global-symbol tl_table --keep-global-symbol tl_table_${id} ${id}.linked ${id}.o
        DEPENDS ${libraries} ${objects} table $<TARGET_OBJECTS:table>
        COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(tapline_cpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${id}.o)
endfunction()

# dispatch.cpp has what each of these needs of the CPU.
if(architecture STREQUAL x86)
    variant(x86-64 FLAGS -O2)
    variant(avx2 FLAGS ${avx2})
    variant(avx-vnni EXTENDS avx2 FLAGS -mavxvnni WHERE AVXVNNI TRY "{vex} vpdpbusd %ymm0, %ymm0, %ymm0")
    variant(avx512 FLAGS ${avx2} -mavx512f -mavx512cd -mavx512vl -mavx512dq -mavx512bw)
    variant(avx512-vnni EXTENDS avx512 FLAGS -mavx512vnni WHERE AVX512VNNI TRY "vpdpbusd %zmm0, %zmm0, %zmm0")
    variant(avx512-bf16 EXTENDS avx512-vnni FLAGS -mavx512bf16 WHERE AVX512BF16 TRY "vdpbf16ps %zmm0, %zmm0, %zmm0")
    variant(amx EXTENDS avx512-bf16 FLAGS -mavx512vbmi -mamx-tile -mamx-int8 WHERE AMX_ TRY tilerelease)
else()
    # None has f16 arithmetic, with which ggml would also sum in f16.
    variant(armv8 FLAGS -march=armv8-a)
    variant(dotprod EXTENDS armv8 FLAGS -march=armv8.2-a+dotprod WHERE "DOTPROD|ggml_vdotq" TRY "sdot v0.4s, v0.16b, v0.16b")
    variant(i8mm EXTENDS dotprod FLAGS -march=armv8.2-a+dotprod+i8mm WHERE MATMUL_INT8 TRY "smmla v0.4s, v0.16b, v0.16b")
    variant(bf16 EXTENDS i8mm FLAGS -march=armv8.2-a+dotprod+i8mm+bf16 WHERE BF16_VECTOR TRY "bfdot v0.4s, v0.8h, v0.8h")
endif()
