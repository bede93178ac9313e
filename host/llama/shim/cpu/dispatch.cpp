// Chooses a variant of the CPU backend when the process starts, and sends each of the backend's functions there.

#include "shim.h"

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

using Function = void (*)();

// Weak, so that a variant which the compiler could not build is null. The one for any CPU must be there.
#define TL_TABLE(id) extern "C" __attribute__((weak)) const Function tl_table_##id[];
#ifdef __x86_64__
TL_TABLE(amx) TL_TABLE(avx512_bf16) TL_TABLE(avx512_vnni) TL_TABLE(avx512) TL_TABLE(avx_vnni) TL_TABLE(avx2)
extern "C" const Function tl_table_x86_64[];
#else
TL_TABLE(bf16) TL_TABLE(i8mm) TL_TABLE(dotprod)
extern "C" const Function tl_table_armv8[];
#endif

extern "C" {
// The chosen variant's table.
__attribute__((visibility("hidden"), used)) const Function * tl_functions;
}

// Each function jumps to its entry of the table, with its arguments as they are.
#ifdef __x86_64__
#define TL_JUMP "endbr64\n mov tl_functions(%rip), %r11\n jmp *tl_offset(%r11)\n"
#else
#define TL_JUMP "hint #34\n adrp x16, tl_functions\n ldr x16, [x16, :lo12:tl_functions]\n ldr x16, [x16, tl_offset]\n br x16\n"
#endif
#define TL_FUNCTION(name) \
    ".globl " #name "\n .type " #name ", %function\n" #name ":\n" TL_JUMP ".set tl_offset, tl_offset + 8\n"
asm(".pushsection .text\n .balign 16\n .set tl_offset, 0\n"
#include "functions.inc"
    ".popsection");

namespace {

struct Variant {
    const char * name;
    const Function * table;
    bool is_supported;
};

bool has(uint64_t word, std::initializer_list<int> bits) {
    uint64_t mask = 0;
    for (const int bit : bits) {
        mask |= uint64_t(1) << bit;
    }
    return (word & mask) == mask;
}

#ifdef __x86_64__
struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
    Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

// Best first. The bits are those of Intel's manual, volume 2, under CPUID and XGETBV.
auto variants() {
    const Leaf basic(1, 0), extended(7, 0), more(7, 1);
    // The registers that the operating system saves. A CPU's own word is not enough in a virtual machine.
    unsigned saved = 0;
    if (has(basic.c, {27})) {
        asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    }
    // FMA, SSE4.2, AVX and F16C; AVX2 and BMI2.
    const bool avx2 = has(saved, {1, 2}) && has(basic.c, {12, 20, 28, 29}) && has(extended.b, {5, 8});
    // F, DQ, CD, BW and VL.
    const bool avx512 = avx2 && has(saved, {5, 6, 7}) && has(extended.b, {16, 17, 28, 30, 31});
    const bool vnni = avx512 && has(extended.c, {11});
    const bool bf16 = vnni && has(more.a, {5});
    // VBMI; TILE and INT8.
    const bool amx = bf16 && has(saved, {17, 18}) && has(extended.c, {1}) && has(extended.d, {24, 25});
    return std::array<Variant, 7>{{
        {"amx", tl_table_amx, amx},
        {"avx512-bf16", tl_table_avx512_bf16, bf16},
        {"avx512-vnni", tl_table_avx512_vnni, vnni},
        {"avx512", tl_table_avx512, avx512},
        {"avx-vnni", tl_table_avx_vnni, avx2 && has(more.a, {4})},
        {"avx2", tl_table_avx2, avx2},
        {"x86-64", tl_table_x86_64, true},
    }};
}
#else
// Best first. The bits are those of Linux's asm/hwcap.h.
auto variants() {
    // What ARMv8.2 may use: CRC32, ATOMICS and ASIMDRDM; then ASIMDDP.
    const bool dotprod = has(getauxval(AT_HWCAP), {7, 8, 12, 20});
    return std::array<Variant, 4>{{
        {"bf16", tl_table_bf16, dotprod && has(getauxval(AT_HWCAP2), {13, 14})},
        {"i8mm", tl_table_i8mm, dotprod && has(getauxval(AT_HWCAP2), {13})},
        {"dotprod", tl_table_dotprod, dotprod},
        {"armv8", tl_table_armv8, true},
    }};
}
#endif

const char * chosen_name;

// Takes the variant that TAPLINE_CPU names if it can run, and else the best one. Rust reports a name that was passed over.
__attribute__((constructor(101))) void choose() {
    const char * wanted = std::getenv("TAPLINE_CPU");
    for (const Variant & variant : variants()) {
        const bool is_wanted = wanted != nullptr && std::strcmp(wanted, variant.name) == 0;
        if (variant.table != nullptr && variant.is_supported && (chosen_name == nullptr || is_wanted)) {
            chosen_name = variant.name;
            tl_functions = variant.table;
        }
    }
}

} // namespace

const char * tl_cpu_variant(void) {
    return chosen_name;
}

const char * tl_cpu_runnable_variant(size_t index) {
    for (const Variant & variant : variants()) {
        if (variant.table != nullptr && variant.is_supported && index-- == 0) {
            return variant.name;
        }
    }
    return nullptr;
}
