// The product of weights of any type with tokens in f32.
//
// Each lane sums one row's span from its first weight to its last, and the spans are then added in order. So nothing
// but the weights and the token decides the bits of a result.

#include "panel.h"

#ifdef TL_HAS_LANES

namespace kernel {
namespace {

template <int VECTORS, typename Take, typename Step> TL_INLINE void for_each_f32(const Panel & panel, Take take, Step step) {
    for (int from = 0; from < panel.depth; from += STEP) {
        TL_UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            step();
            for (int at = from; at < from + STEP; at += LANES) {
                const auto columns = load_square(panel.rows + vector * LANES * panel.pitch + at * sizeof(float), panel.pitch);
                TL_UNROLL for (int k = 0; k < LANES; k++) {
                    take(at + k, vector, Floats(columns[k]));
                }
            }
        }
    }
}

// Eight rows at a time are transposed within pieces, and then widened from memory. That moves nothing between pieces.
// The next step's weights are transposed between this step's, so that the CPU has work while a sum is awaited.
template <int VECTORS, bool IS_BF16, typename Take, typename Step> TL_INLINE void for_each_half(const Panel & panel, Take take, Step step) {
    constexpr int BANDS = VECTORS * LANES / 8, RUN = 2 * LANES, RUNS = STEP / RUN, PARTS = BANDS * RUNS;
    // A piece has one weight of a band's eight rows.
    alignas(Words) uint16_t columns[2][BANDS][RUNS][8][PIECES][8];
    const auto transpose = [&](int from, int part) {
        const int band = part / RUNS, run = part % RUNS;
        if (part % (PARTS / VECTORS) == 0) {
            step();
        }
        Vectors<FourWords, 2> pairs;
        TL_UNROLL for (int pair = 0; pair < 4; pair++) {
            const char * first = panel.rows + (8 * band + 2 * pair) * panel.pitch + (from + run * RUN) * sizeof(uint16_t);
            const auto zipped = zip_halves(load<Words>(first), load<Words>(first + panel.pitch));
            pairs[0][pair] = zipped[0];
            pairs[1][pair] = zipped[1];
        }
        pairs = {transpose_words(pairs[0]), transpose_words(pairs[1])};
        TL_UNROLL for (int column = 0; column < 8; column++) {
            store(columns[from / STEP & 1][band][run][column], Floats(pairs[column / 4][column % 4]));
        }
    };
    TL_UNROLL for (int part = 0; part < PARTS; part++) {
        transpose(0, part);
    }
    for (ptrdiff_t from = 0; from < panel.depth; from += STEP) {
        const auto & present = columns[from / STEP & 1];
        TL_UNROLL for (int k = 0; k < STEP; k++) {
            if (k % (STEP / PARTS) == 0 && from + STEP < panel.depth) {
                transpose(from + STEP, k / (STEP / PARTS));
            }
            TL_UNROLL for (int vector = 0; vector < VECTORS; vector++) {
                const Halves halves = load_halves([&](int lane) {
                    const int row = vector * LANES + lane;
                    return &present[row / 8][k / RUN][k % 8][k % RUN / 8][row % 8];
                });
                take(from + k, vector, IS_BF16 ? from_bf16(halves) : from_f16(halves));
            }
        }
    }
}

template <int VECTORS, typename Take, typename Step> TL_INLINE void for_each_decoded(const Panel & panel, Take take, Step step) {
    Codes codes[VECTORS];
    for (int vector = 0; vector < VECTORS; vector++) {
        panel.coding->unpack(panel.rows + vector * LANES * panel.pitch, panel.pitch, panel.depth, codes[vector]);
    }
    const int group_shift = __builtin_ctz(panel.coding->group);
    for (ptrdiff_t at = 0; at < panel.depth; at += 4) {
        if (at % (STEP / VECTORS) == 0) {
            step();
        }
        TL_UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            const Codes & own = codes[vector];
            const Words quad = own.quads[at >> 2];
            const Floats scale = own.scales[at >> group_shift], offset = own.offsets[at >> group_shift];
            TL_UNROLL for (int k = 0; k < 4; k++) {
                take(at + k, vector, multiply_add(to_floats(byte_of(quad, k)), scale, offset));
            }
        }
    }
}

// Calls `take(k, vector, weights)` with weight k of each vector of rows, and `step()` about once for each STEP of those calls.
template <int VECTORS, typename Take, typename Step> TL_INLINE void for_each_weight(const Panel & panel, Take take, Step step) {
    switch (panel.type) {
        case GGML_TYPE_F32: return for_each_f32<VECTORS>(panel, take, step);
        case GGML_TYPE_F16: return for_each_half<VECTORS, false>(panel, take, step);
        case GGML_TYPE_BF16: return for_each_half<VECTORS, true>(panel, take, step);
        default: return for_each_decoded<VECTORS>(panel, take, step);
    }
}

struct InFloats {
    // The padding puts a tile's tokens in different sets of the cache.
    struct alignas(64) Packed {
        float values[SPAN + 16];
    };

    static void pack(const float * input, int depth, Packed & packed) {
        std::fill(std::copy_n(input, depth, packed.values), packed.values + SPAN, 0.0f);
    }
};

// One or two tokens take each weight as it is unpacked.
template <int COUNT, int VECTORS> struct FewTokens : InFloats {
    static constexpr int ROWS = VECTORS * LANES;

    [[gnu::flatten]] static void multiply(Panel panel, const Packed * packed, const Results & results) {
        Floats sums[COUNT][VECTORS] = {};
        const auto take = [&](ptrdiff_t k, int vector, Floats weights) {
            TL_UNROLL for (int token = 0; token < COUNT; token++) {
                sums[token][vector] = multiply_add(weights, broadcast(packed[token].values[k]), sums[token][vector]);
            }
        };
        const int parts = (LANES * STEP + panel.depth - 1) / panel.depth;
        const auto step = [&] { panel.ahead.fetch(parts); };
        if constexpr (VECTORS > 2) {
            for_each_decoded<VECTORS>(panel, take, step);
        } else {
            for_each_weight<VECTORS>(panel, take, step);
        }
        panel.ahead.fetch(ROWS);
        TL_UNROLL for (int at = 0; at < COUNT * VECTORS; at++) {
            results.put(at / VECTORS, at % VECTORS, sums[at / VECTORS][at % VECTORS]);
        }
    }
};

struct ManyTokens : InFloats {
    static constexpr int ROWS = 2 * LANES;

    [[gnu::flatten]] static void multiply(Panel panel, const Packed * packed, const Results & results) {
        Pair weights[SPAN];
        // The next panel is fetched partly while this one is unpacked, and partly between its tiles.
        int steps = 0;
        const auto take = [&](int k, int vector, Floats unpacked) { weights[k][vector] = unpacked; };
        for_each_weight<2>(panel, take, [&] { panel.ahead.fetch(steps++ % 2); });
        multiply_tiles<multiply_add>(weights, panel.depth, packed, panel.ahead, results);
    }
};

} // namespace

void multiply_floats(const Task & task) {
    // With more rows, no sum waits for the one before it. Floats wait for the memory anyway, and are best read in few rows.
    switch (task.count) {
        case 1: return coding_of(task.type) != nullptr ? multiply_by_panels<FewTokens<1, 4>>(task) : multiply_by_panels<FewTokens<1, 2>>(task);
        case 2: return multiply_by_panels<FewTokens<2, 2>>(task);
        default: return multiply_by_panels<ManyTokens>(task);
    }
}

} // namespace kernel

#endif
