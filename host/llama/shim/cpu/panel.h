// How a thread goes through its part of a product. It copies a block of tokens into the second cache, and multiplies
// them with one panel of weights after another. A panel is one span of a few rows, and is unpacked into the first cache.
#pragma once

#include "codes.h"
#include "product.h"
#include "scratch.h"
#include "tile.h"

#ifdef TL_HAS_LANES

#include <algorithm>

namespace kernel {

// The rows from `top` to `bottom` of a matrix, by some tokens.
struct Task {
    const char * weights;
    ggml_type type;
    ptrdiff_t pitch;
    int64_t width;
    int64_t top;
    int64_t bottom;
    const Token * tokens;
    int count;
};

// Every panel's rows divide it, so tasks are best cut at its multiples.
constexpr int MOST_ROWS = 4 * LANES;
// A panel's depth is a multiple of it.
constexpr int STEP = 32;

// With the tokens in f32. A token's results have the same bits in any task, and with any instruction set.
void multiply_floats(const Task & task);
// With the tokens rounded to 8 bits. Null if there are no instructions for that. The type must have a coding.
extern void (*const multiply_integers)(const Task & task);
// With float weights and the tokens both rounded to bf16. Null if there are no fast instructions for that.
extern void (*const multiply_bf16)(const Task & task);

// The weights to fetch from memory while a panel is multiplied, in as many parts as the panel has rows.
struct Ahead {
    // An integer, since behind the last panel it is outside the weights.
    uintptr_t at;
    ptrdiff_t stride;
    int bytes;
    int parts;

    TL_INLINE void fetch(int count) {
        for (; count > 0 && parts > 0; count--, parts--, at += stride) {
            for (int line = 0; line < bytes; line += 64) {
                __builtin_prefetch(reinterpret_cast<const void *>(at + line), 0, 2);
            }
        }
    }
};

struct Panel {
    const char * rows;
    ggml_type type;
    const Coding * coding;
    ptrdiff_t pitch;
    int depth;
    Ahead ahead;
};

// Where a panel's sums go.
struct Results {
    const Token * tokens;
    int count;
    int64_t top;
    // The panel's rows that the matrix has.
    int rows;
    // Whether earlier spans have left sums there.
    bool adds;

    TL_INLINE void fetch(int token, int vector) const { __builtin_prefetch(tokens[token].output + top + vector * LANES, 1); }

    TL_INLINE void put(int token, int vector, Floats sums) const {
        float * output = tokens[token].output + top + vector * LANES;
        if (__builtin_expect((vector + 1) * LANES <= rows, true)) {
            store(output, adds ? load<Floats>(output) + sums : sums);
        } else {
            put_some(output, sums, rows - vector * LANES);
        }
    }

    [[gnu::noinline]] void put_some(float * output, Floats sums, int lanes) const {
        for (int lane = 0; lane < lanes; lane++) {
            output[lane] = adds ? output[lane] + sums[lane] : sums[lane];
        }
    }
};

template <auto MULTIPLY_ADD, int COUNT, typename Weights, typename Packed>
[[gnu::noinline]] static void multiply_tile(const Weights * weights, int depth, const Packed * packed, int first, const Results & results) {
    TL_UNROLL for (int token = 0; token < COUNT; token++) {
        results.fetch(first + token, 0);
        results.fetch(first + token, 1);
    }
    Pair sums[COUNT] = {};
    accumulate<MULTIPLY_ADD>(sums, weights, packed[first].values, sizeof(Packed) / sizeof(packed->values[0]), 1, depth);
    TL_UNROLL for (int token = 0; token < COUNT; token++) {
        results.put(first + token, 0, sums[token][0]);
        results.put(first + token, 1, sums[token][1]);
    }
}

// Passes all tokens over an unpacked panel of two vectors of rows, and fetches the rest of the next panel between the tiles.
template <auto MULTIPLY_ADD, typename Weights, typename Packed>
TL_INLINE void multiply_tiles(const Weights * weights, int depth, const Packed * packed, Ahead & ahead, const Results & results) {
    const int parts = (ahead.parts * TILE + results.count - 1) / results.count;
    for_each_tile<TILE>(0, results.count, [&](int first, auto size) {
        ahead.fetch(parts);
        multiply_tile<MULTIPLY_ADD, size()>(weights, depth, packed, first, results);
    });
}

// A copy of a panel that lacks some of `height` rows or ends within a step, filled up with zeros.
// It is f32 if the type is a rare one, which only ggml can unpack.
Panel filled_up(Panel panel, int rows, int height);

// A `Method` has:
//
// ROWS                             the rows of its panels
// Packed                           one span of a token, as it wants it
// pack(input, depth, packed)
// multiply(panel, packed, results) where `packed` has that span of each token
template <typename Method> void multiply_by_panels(const Task & task) {
    using Packed = typename Method::Packed;
    constexpr int64_t BLOCK_BYTES = 256 << 10;
    const int64_t reach = SPAN * std::max<int64_t>(1, BLOCK_BYTES / (task.count * sizeof(Packed)));
    Packed * packed = scratch<Packed>((std::min(reach, task.width) + SPAN - 1) / SPAN * task.count);
    const Coding * coding = coding_of(task.type);
    const bool is_rare = coding == nullptr && ggml_is_quantized(task.type);
    const ptrdiff_t span_bytes = ggml_row_size(task.type, SPAN);

    for (int64_t from = 0; from < task.width; from += reach) {
        const int64_t end = std::min(from + reach, task.width);
        const auto depth = [&](int64_t at) { return int(std::min<int64_t>(SPAN, end - at)); };
        for (int token = 0; token < task.count; token++) {
            for (int64_t at = from; at < end; at += SPAN) {
                Method::pack(task.tokens[token].input + at, depth(at), packed[(at - from) / SPAN * task.count + token]);
            }
        }
        for (int64_t top = task.top; top < task.bottom; top += Method::ROWS) {
            const int rows = std::min<int64_t>(Method::ROWS, task.bottom - top);
            for (int64_t at = from; at < end; at += SPAN) {
                const char * first = task.weights + top * task.pitch;
                const ptrdiff_t offset = at / SPAN * span_bytes, bytes = span_bytes * depth(at) / SPAN;
                // Where whole rows are taken, the next ones are fetched in the order of their addresses, which is faster.
                const uintptr_t next = reinterpret_cast<uintptr_t>(first) + Method::ROWS * task.pitch;
                const Ahead ahead = reach >= task.width ? Ahead{next + Method::ROWS * offset, bytes, int(bytes), Method::ROWS}
                                                        : Ahead{next + offset, task.pitch, int(bytes) + 63, Method::ROWS};
                Panel panel{first + offset, task.type, coding, task.pitch, depth(at), ahead};
                if (is_rare || rows < Method::ROWS || panel.depth % STEP != 0) {
                    panel = filled_up(panel, rows, Method::ROWS);
                }
                Method::multiply(panel, packed + (at - from) / SPAN * task.count, {task.tokens, task.count, top, rows, at > 0});
            }
        }
    }
}

} // namespace kernel

#endif
