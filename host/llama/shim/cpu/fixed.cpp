// For systems on which the CPU backend is built for one instruction set.

#include "shim.h"

const char * tl_cpu_variant(void) {
#ifdef __AVX2__
    return "avx2";
#else
    return "default";
#endif
}

const char * tl_cpu_runnable_variant(size_t index) {
    return index == 0 ? tl_cpu_variant() : nullptr;
}
