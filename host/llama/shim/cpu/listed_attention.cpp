// Attention on the CPU for tokens that each see cells of their own, as those of parallel streams do.
//
// It lists a token's cells once, and serves several heads from each cell that it loads.

#include "attention.h"
#include "scratch.h"
#include "tile.h"

#ifdef TL_HAS_LANES

#include "ggml-impl.h"

#include <algorithm>

namespace kernel {
namespace {

constexpr int MOST_HEADS = 4;
// The cells are scored this many at a time.
constexpr int RUN = 2 * LANES;

// A token's cells. Copies of the last, which are hidden, fill the lists up to `padded` and one run beyond.
struct Cells {
    std::vector<int32_t> indices;
    std::vector<float> biases;
    int count;
    int padded;

    void list(const ggml_tensor * mask, int64_t token, int64_t all) {
        const ggml_fp16_t * own = row<ggml_fp16_t>(mask, token, 0);
        indices.clear();
        biases.clear();
        for (int32_t index = 0; index < all; index++) {
            if (own[index] != HIDDEN) {
                indices.push_back(index);
                biases.push_back(own[index] == 0 ? 0.0f : ggml_fp16_to_fp32(own[index]));
            }
        }
        count = indices.size();
        padded = GGML_PAD(count, RUN);
        indices.resize(padded + RUN, count > 0 ? int32_t{indices.back()} : 0);
        biases.resize(padded, -INFINITY);
    }
};

TL_INLINE Floats load_floats(const float * at) {
    return load<Floats>(at);
}

TL_INLINE Floats load_floats(const ggml_fp16_t * at) {
    return from_f16(load<Halves>(at));
}

// What HEADS adjacent heads of one token, which share their keys and values, attend to.
template <typename Cached, int HEADS> struct Group {
    const ggml_tensor * node;
    int64_t token;
    int64_t head;
    int64_t shared;
    const Cells & cells;
    // For each head, one for each cell.
    float * weights;

    // A cell has a lane.
    void score(const float * queries) const {
        constexpr int IN_WORD = 4 / sizeof(Cached);
        const ggml_tensor * keys = node->src[1];
        const int size = keys->ne[0];
        for (int first = 0; first < cells.padded; first += RUN) {
            const Cached *rows[RUN], *later[RUN];
            for (int cell = 0; cell < RUN; cell++) {
                rows[cell] = row<Cached>(keys, cells.indices[first + cell], shared);
                later[cell] = row<Cached>(keys, cells.indices[first + RUN + cell], shared);
            }
            Pair sums[HEADS] = {};
            for (int at = 0; at < size; at += 4 * IN_WORD) {
                // Four steps take one line of each row, and so each fetches a quarter of the later ones.
                const int quarter = at / (4 * IN_WORD) % 4;
                TL_UNROLL for (int cell = 0; cell < RUN / 4; cell++) {
                    __builtin_prefetch(later[quarter * RUN / 4 + cell] + at, 0, 2);
                }
                TL_UNROLL for (int vector = 0; vector < 2; vector++) {
                    const FourWords columns = load_four_columns([&](int lane) { return rows[vector * LANES + lane] + at; });
                    TL_UNROLL for (int k = 0; k < 4 * IN_WORD; k++) {
                        const Floats key = IN_WORD == 1 ? Floats(columns[k % 4]) : widen_halves(columns[k / 2])[k % 2];
                        TL_UNROLL for (int h = 0; h < HEADS; h++) {
                            sums[h][vector] = multiply_add(key, broadcast(queries[h * size + at + k]), sums[h][vector]);
                        }
                    }
                }
            }
            TL_UNROLL for (int at = 0; at < 2 * HEADS; at++) {
                const int cell = first + at % 2 * LANES;
                store(weights + at / 2 * cells.padded + cell, biased(sums[at / 2][at % 2], load<Floats>(&cells.biases[cell])));
            }
        }
    }

    // Turns one head's scores into weights, and returns their sum.
    float weigh_all(float * own) const {
        Floats highest = broadcast(LOWEST);
        for (int cell = 0; cell < cells.padded; cell += LANES) {
            highest = higher(load<Floats>(own + cell), highest);
        }
        float top = LOWEST, total = 0;
        for (int lane = 0; lane < LANES; lane++) {
            top = std::max(top, float(highest[lane]));
        }
        for (int cell = 0; cell < cells.padded; cell += LANES) {
            store(own + cell, weigh(load<Floats>(own + cell), rounded(broadcast(top))));
        }
        for (int cell = 0; cell < cells.count; cell++) {
            total += own[cell];
        }
        return total;
    }

    // Computes COUNT vectors of the results, of which the last has only WIDTH values.
    template <int COUNT, int WIDTH = LANES> void mix(int from, const float * norms) const {
        Floats sums[HEADS][COUNT] = {};
        for (int cell = 0; cell < cells.count; cell++) {
            const Cached * values = row<Cached>(node->src[2], cells.indices[cell], shared) + from;
            const Cached * later = row<Cached>(node->src[2], cells.indices[cell + 8], shared) + from;
            TL_UNROLL for (int at = 0; at < COUNT; at++) {
                if (at * LANES * sizeof(Cached) % 64 == 0) {
                    __builtin_prefetch(later + at * LANES);
                }
                Cached some[LANES] = {};
                const Floats value = load_floats(WIDTH == LANES ? values + at * LANES : (std::copy_n(values, WIDTH, some), some));
                TL_UNROLL for (int h = 0; h < HEADS; h++) {
                    sums[h][at] = multiply_add(value, broadcast(weights[h * cells.padded + cell]), sums[h][at]);
                }
            }
        }
        TL_UNROLL for (int at = 0; at < HEADS * COUNT; at++) {
            const Floats results = sums[at / COUNT][at % COUNT] * norms[at / COUNT];
            std::memcpy(row<float>(node, head + at / COUNT, token) + from + at % COUNT * LANES, &results, WIDTH * sizeof(float));
        }
    }

    void attend() const {
        const int size = node->src[1]->ne[0];
        const float scale = query_scale(node);
        float *queries = weights + HEADS * cells.padded, norms[HEADS];
        for (int h = 0; h < HEADS; h++) {
            const float * query = row<float>(node->src[0], token, head + h);
            std::transform(query, query + size, queries + h * size, [&](float value) { return value * scale; });
        }
        score(queries);
        for (int h = 0; h < HEADS; h++) {
            norms[h] = inverse_or_zero(weigh_all(weights + h * cells.padded));
        }
        constexpr int VECTORS = HEADS == 1 ? 8 : HEADS == 2 || REGISTERS == 32 ? 4 : 2;
        for_each_tile<VECTORS>(0, node->ne[0] / LANES, [&](int first, auto count) { mix<count()>(first * LANES, norms); });
        if constexpr (LANES > 8) {
            if (node->ne[0] % LANES != 0) {
                mix<1, 8>(node->ne[0] - 8, norms);
            }
        }
    }
};

template <typename Cached> void attend(const ggml_tensor * node, int64_t token, int64_t first, int64_t end, const Cells & cells) {
    const int64_t group = node->ne[1] / node->src[1]->ne[2];
    float * weights = scratch<float, Cells>(MOST_HEADS * (cells.padded + node->src[1]->ne[0]));
    for (int64_t head = first, count; head < end; head += count) {
        const int64_t shared = head / group;
        count = std::min<int64_t>({MOST_HEADS, end - head, (shared + 1) * group - head});
        switch (count) {
            case 1: Group<Cached, 1>{node, token, head, shared, cells, weights}.attend(); break;
            case 2: Group<Cached, 2>{node, token, head, shared, cells, weights}.attend(); break;
            case 3: Group<Cached, 3>{node, token, head, shared, cells, weights}.attend(); break;
            default: Group<Cached, MOST_HEADS>{node, token, head, shared, cells, weights}.attend();
        }
    }
}

} // namespace

void attend_by_list(const ggml_tensor * node, int64_t token, int64_t first, int64_t end) {
    thread_local Cells cells;
    cells.list(node->src[3], token, node->src[1]->ne[1]);
    (node->src[1]->type == GGML_TYPE_F16 ? attend<ggml_fp16_t> : attend<float>)(node, token, first, end, cells);
}

void attend_by_lists(ggml_tensor * node, int thread, int threads, void *) {
    const int64_t tokens = node->ne[2], heads = node->ne[1];
    // Threads take whole tokens if there are enough, and else even shares of each token's heads.
    const bool by_token = tokens >= 4 * threads;
    const int64_t first = by_token ? 0 : heads * thread / threads, end = by_token ? heads : heads * (thread + 1) / threads;
    for (int64_t token = by_token ? thread : 0; token < tokens && first < end; token += by_token ? threads : 1) {
        attend_by_list(node, token, first, end);
    }
}

} // namespace kernel

#endif
