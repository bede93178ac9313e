// What the two attention kernels share. They give a token the same bits, so the rest of a pass cannot change its row.
//
// Both sum a score from its first term to its last, and the values from the first cell to the last. Scores are in base 2,
// and what the softmax takes off them is an integer. That scales all sums by a power of 2, which rounds nothing.
#pragma once

#include "kernel.h"
#include "lanes.h"

#ifdef TL_HAS_LANES

#include <cmath>
#include <initializer_list>

namespace kernel {

// Minus infinity, with which the mask hides a cell from a token.
constexpr ggml_fp16_t HIDDEN = 0xFC00;
constexpr float LOG2_E = 1.442695041f;
// The highest score before any cell is seen. Minus infinity would make its difference from a hidden score NaN.
constexpr float LOWEST = -3e38f;
// A band is the tokens that the blocked kernel takes together, one in each lane of two vectors.
constexpr int BAND = 2 * LANES;

inline float query_scale(const ggml_tensor * node) {
    return parameter(node, 0) * LOG2_E;
}

TL_INLINE Floats biased(Floats products, Floats bias) {
    return bias == -INFINITY ? bias : multiply_add(bias, broadcast(LOG2_E), products);
}

TL_INLINE Floats higher(Floats a, Floats b) {
    return a > b ? a : b;
}

// `values * 2^exponents`, for integers up to 0. A true zero spares later products from numbers that slow the CPU down.
TL_INLINE Floats scaled_down(Floats values, Floats exponents) {
    // The sum has the exponent, with its bias, in its lowest bits.
    return exponents < -80 ? Floats{} : values * Floats(Words(exponents + (0x1.8p23f + 127)) << 23);
}

// 2^(scores - ceiling), where `ceiling` is the highest score, rounded.
TL_INLINE Floats weigh(Floats scores, Floats ceiling) {
    const Floats whole = rounded(scores), rest = scores - whole;
    // Taylor's series, whose terms are ln(2)^n / n!.
    Floats sum = broadcast(1.5403530e-4f);
    TL_UNROLL for (const float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f}) {
        sum = multiply_add(sum, rest, broadcast(term));
    }
    return scaled_down(sum, whole - ceiling);
}

inline float inverse_or_zero(float total) {
    return total == 0 ? 0 : 1 / total;
}

void attend_in_blocks(ggml_tensor * node, int thread, int threads, void *);
void attend_by_lists(ggml_tensor * node, int thread, int threads, void *);
// The same for the heads from `first` to `end` of one token.
void attend_by_list(const ggml_tensor * node, int64_t token, int64_t first, int64_t end);

} // namespace kernel

#endif
