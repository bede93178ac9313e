// Included before ggml-cpu.c on x86, whose threads wait for each other after every node by spinning.
//
// Where other programs share the cores, the thread that is waited for may have no core, and each node then costs a whole
// time slice. So a thread that has spun for long gives its core up. On a quiet machine it gets the core back at once.
#pragma once

#include <sched.h>
#include <stdint.h>
#include <x86intrin.h>

static inline void tl_pause(void) {
    // In ticks of the time stamp counter, of which a microsecond has a few thousand.
    const uint64_t longest_pause = 4000, patience = 100000;
    static __thread uint64_t began, latest;
    _mm_pause();
    const uint64_t now = __rdtsc();
    if (now - latest > longest_pause) {
        began = now;
    }
    latest = now;
    if (now - began > patience) {
        sched_yield();
        began = latest = __rdtsc();
    }
}

#define _mm_pause tl_pause
