// Attention on the CPU for tokens that see much the same cells as their neighbours, as those of a prompt do.
//
// A token has a lane, so the softmax needs no sums across lanes, and keys and values are read as the cache has them.
// The cells are taken a block at a time, with a running softmax. A block serves all heads that share it, and a band
// skips the cells that are hidden from all its tokens.

#include "attention.h"
#include "scratch.h"
#include "tile.h"

#ifdef TL_HAS_LANES

#include "ggml-cpu.h"

#include <algorithm>

namespace kernel {
namespace {

constexpr int CELLS = 96;
// A task's queries and sums take at most this, so that they stay in the second cache.
constexpr int64_t TASK_BYTES = 192 << 10;

// The running softmax of one head for a band.
struct Softmax {
    Pair ceiling;
    Pair total;
};

// What a band sees of a block: the cells from `first` to `end`, with the mask's values.
struct View {
    Pair biases[CELLS];
    int first = CELLS;
    int end = 0;

    View(const ggml_tensor * mask, int64_t token, int tokens, int64_t from, int cells) {
        ggml_fp16_t copy[BAND][CELLS];
        const char * rows = row<char>(mask, token, 0) + from * sizeof(ggml_fp16_t);
        ptrdiff_t pitch = mask->nb[1];
        if (tokens < BAND || cells < CELLS) {
            for (int lane = 0; lane < BAND; lane++) {
                std::fill_n(copy[lane], CELLS, HIDDEN);
                if (lane < tokens) {
                    std::memcpy(copy[lane], rows + lane * pitch, cells * sizeof(ggml_fp16_t));
                }
            }
            rows = reinterpret_cast<const char *>(copy);
            pitch = sizeof(copy[0]);
        }
        // Where a bit differs from HIDDEN's for some token.
        ggml_fp16_t differences[CELLS] = {};
        for (int lane = 0; lane < BAND; lane++) {
            const auto * own = reinterpret_cast<const ggml_fp16_t *>(rows + lane * pitch);
            for (int cell = 0; cell < CELLS; cell++) {
                differences[cell] |= own[cell] ^ HIDDEN;
            }
        }
        for (first = 0; first < CELLS && differences[first] == 0;) {
            first++;
        }
        for (end = CELLS; end > first && differences[end - 1] == 0;) {
            end--;
        }
        for (int cell = first - first % (2 * LANES); cell < end; cell += 2 * LANES) {
            for (int vector = 0; vector < 2; vector++) {
                const auto columns = load_square(rows + vector * LANES * pitch + cell * sizeof(ggml_fp16_t), pitch);
                TL_UNROLL for (int at = 0; at < 2 * LANES; at++) {
                    biases[cell + at][vector] = widen_halves(columns[at / 2])[at % 2];
                }
            }
        }
    }
};

// The keys or the values of a block of cells in f32, apart from those of other heads. Only what is seen is copied.
struct Copy {
    const ggml_tensor * cache;
    float * cells;
    int size;

    void take(int64_t from, int64_t head, int first, int end) const {
        for (int cell = first; cell < end; cell++) {
            if (cache->type == GGML_TYPE_F16) {
                ggml_cpu_fp16_to_fp32(row<ggml_fp16_t>(cache, from + cell, head), cells + cell * size, size);
            } else {
                std::copy_n(row<float>(cache, from + cell, head), size, cells + cell * size);
            }
        }
    }
};

// Adds a block to one head's sums for a band.
void add_block(const Copy & keys, const Copy & values, const View & view, const Pair * queries, Softmax & softmax, Pair * mixed) {
    Pair weights[CELLS], highest = softmax.ceiling, falls;
    for_each_tile<TILE>(view.first, view.end, [&](int first, auto size) {
        constexpr int COUNT = size();
        Pair sums[COUNT] = {};
        accumulate(sums, queries, keys.cells + first * keys.size, keys.size, 1, keys.size);
        TL_UNROLL for (int at = 0; at < 2 * COUNT; at++) {
            const Floats scores = biased(sums[at / 2][at % 2], view.biases[first + at / 2][at % 2]);
            weights[first + at / 2][at % 2] = scores;
            highest[at % 2] = higher(scores, highest[at % 2]);
        }
    });
    for (int vector = 0; vector < 2; vector++) {
        const Floats ceiling = rounded(highest[vector]);
        falls[vector] = scaled_down(broadcast(1), softmax.ceiling[vector] - ceiling);
        Floats total = softmax.total[vector] * falls[vector];
        for (int cell = view.first; cell < view.end; cell++) {
            total += weights[cell][vector] = weigh(weights[cell][vector], ceiling);
        }
        softmax.ceiling[vector] = ceiling;
        softmax.total[vector] = total;
    }
    for_each_tile<TILE>(0, values.size, [&](int first, auto size) {
        constexpr int COUNT = size();
        Pair sums[COUNT];
        TL_UNROLL for (int at = 0; at < 2 * COUNT; at++) {
            sums[at / 2][at % 2] = mixed[first + at / 2][at % 2] * falls[at % 2];
        }
        accumulate(sums, weights + view.first, values.cells + view.first * values.size + first, 1, values.size, view.end - view.first);
        TL_UNROLL for (int at = 0; at < 2 * COUNT; at++) {
            mixed[first + at / 2][at % 2] = sums[at / 2][at % 2];
        }
    });
}

// Computes some tokens of some adjacent heads, which share their keys and values.
void attend(const ggml_tensor * node, int64_t first, int tokens, int first_head, int heads) {
    const int shared = first_head / (node->ne[1] / node->src[1]->ne[2]), key_size = node->src[1]->ne[0], value_size = node->ne[0];
    const int bands = (tokens + BAND - 1) / BAND, size = key_size + value_size;
    const float scale = query_scale(node);
    float * copies = scratch<float, Copy>(CELLS * size);
    const Copy keys{node->src[1], copies, key_size}, values{node->src[2], copies + CELLS * key_size, value_size};

    // A state is one head of one band: its queries, and then its sums.
    Pair * states = scratch<Pair>(bands * heads * size);
    Softmax * softmaxes = scratch<Softmax>(bands * heads);
    std::fill_n(states, bands * heads * size, Pair{});
    std::fill_n(softmaxes, bands * heads, Softmax{{broadcast(LOWEST), broadcast(LOWEST)}, {}});
    // `lane` is the token's first value in its state, and its others follow at steps of BAND.
    const auto for_each_lane = [&](auto take) {
        for (int head = 0; head < heads; head++) {
            for (int token = 0; token < tokens; token++) {
                const int state = token / BAND * heads + head;
                float * lane = reinterpret_cast<float *>(states + state * size) + token % BAND;
                take(first + token, first_head + head, lane, softmaxes[state].total[token % BAND / LANES][token % LANES]);
            }
        }
    };

    for_each_lane([&](int64_t token, int64_t head, float * lane, float) {
        const float * query = row<float>(node->src[0], token, head);
        for (int at = 0; at < key_size; at++) {
            lane[at * BAND] = query[at] * scale;
        }
    });
    for (int64_t from = 0; from < keys.cache->ne[1]; from += CELLS) {
        const int cells = std::min<int64_t>(CELLS, keys.cache->ne[1] - from);
        for (int band = 0, copied_first = 0, copied_end = 0; band < bands; band++) {
            const View view(node->src[3], first + band * BAND, std::min(BAND, tokens - band * BAND), from, cells);
            if (view.first == view.end) {
                continue;
            }
            if (view.first < copied_first || view.first > copied_end) {
                copied_first = copied_end = view.first;
            }
            keys.take(from, shared, copied_end, view.end);
            values.take(from, shared, copied_end, view.end);
            copied_end = std::max(copied_end, view.end);
            for (int state = band * heads; state < (band + 1) * heads; state++) {
                add_block(keys, values, view, states + state * size, softmaxes[state], states + state * size + key_size);
            }
        }
    }
    for_each_lane([&](int64_t token, int64_t head, const float * lane, float total) {
        const float norm = inverse_or_zero(total);
        float * result = row<float>(node, head, token);
        int nans = 0;
        for (int at = 0; at < value_size; at++) {
            result[at] = lane[(key_size + at) * BAND] * norm;
            nans += std::isnan(result[at]);
        }
        // A hidden cell has the weight 0, which makes NaN of a value that overflowed in some other sequence.
        if (nans > 0) {
            attend_by_list(node, token, head, head + 1);
        }
    });
}

} // namespace

void attend_in_blocks(ggml_tensor * node, int, int threads, void *) {
    const int64_t tokens = node->ne[2], heads = node->ne[1], group = heads / node->src[1]->ne[2], bands = parts(tokens, BAND);
    const int64_t state_bytes = (node->src[1]->ne[0] + node->ne[0]) * sizeof(Pair);
    const int64_t most_states = std::max<int64_t>(1, std::min(TASK_BYTES / state_bytes, bands * heads / (3 * threads)));
    // The tokens are cut into runs of bands, and each group's heads into shares.
    const int64_t runs = parts(bands, std::max<int64_t>(1, most_states / group)), shares = parts(group, most_states);
    const int64_t in_run = heads / group * shares;
    for (int64_t task; (task = next_task(node)) < runs * in_run;) {
        // The last tokens see the most, so they go first.
        const int64_t run = runs - 1 - task / in_run, first = run * bands / runs * BAND;
        const int64_t share = task % in_run, head = share * group / shares;
        attend(node, first, std::min((run + 1) * bands / runs * BAND, tokens) - first, head, (share + 1) * group / shares - head);
    }
}

} // namespace kernel

#endif
