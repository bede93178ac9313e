// The innermost loop of the products in f32 or bf16, and of attention.
#pragma once

#include "lanes.h"

#ifdef TL_HAS_LANES

#include <type_traits>

namespace kernel {

// A tile's sums are two vectors by this many, and with their operands just fit the registers.
constexpr int TILE = REGISTERS == 32 ? 12 : 6;
using Pair = Vectors<Floats, 2>;

// Adds `pairs[k] * scalars[i * across + k * along]` to `sums[i]`, for each k below `depth` in turn.
template <auto MULTIPLY_ADD = multiply_add, int COUNT, typename Vector, typename Scalar>
TL_INLINE void accumulate(Pair (&sums)[COUNT], const Vectors<Vector, 2> * pairs, const Scalar * scalars, ptrdiff_t across,
                          ptrdiff_t along, int depth) {
    _Pragma("GCC unroll 4") for (int k = 0; k < depth; k++, scalars += along) {
        Vector first = pairs[k][0], second = pairs[k][1];
        pin(first);
        pin(second);
        TL_UNROLL for (int i = 0; i < COUNT; i++) {
            const Vector scalar = scalars[i * across] - Vector{};
            sums[i][0] = MULTIPLY_ADD(first, scalar, sums[i][0]);
            sums[i][1] = MULTIPLY_ADD(second, scalar, sums[i][1]);
        }
    }
}

// Cuts the numbers from `first` to `end` into tiles of at most MOST, and calls `take(first, size)` with each.
// The size is a constant, `size()`.
template <int MOST, typename Take> TL_INLINE void for_each_tile(int first, int end, Take take) {
    for (; end - first >= MOST; first += MOST) {
        take(first, std::integral_constant<int, MOST>{});
    }
    if constexpr (MOST > 1) {
        for_each_tile<MOST - 1>(first, end, take);
    }
}

} // namespace kernel

#endif
