// Attention on the CPU for tokens that each see a small part of the cache, as packed prompts and parallel streams do.
//
// ggml's kernels go through the whole mask for every head, and read the cache again for each head of a group. This one
// lists a token's cells once, and serves several heads from each cell that it loads.

#include "kernel.h"

#include "ggml-impl.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__F16C__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <vector>

// Sets y to exp(x - max), and returns the sum.
extern "C" double ggml_vec_soft_max_f32(int n, float * y, const float * x, float max);

namespace {

constexpr int LANES = 8;
using Lanes = float __attribute__((vector_size(LANES * sizeof(float))));

// As many values of an f16 cache.
struct Halves {
    ggml_fp16_t values[LANES];
};

Lanes widen(const Lanes & lanes) {
    return lanes;
}

Lanes widen(const Halves & halves) {
#ifdef __F16C__
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(&halves)));
#elif defined(__aarch64__)
    const float16x8_t all = vreinterpretq_f16_u16(vld1q_u16(halves.values));
    const float32x4_t low = vcvt_f32_f16(vget_low_f16(all)), high = vcvt_high_f32_f16(all);
    return Lanes{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
#else
    Lanes lanes;
    ggml_fp16_to_fp32_row(halves.values, reinterpret_cast<float *>(&lanes), LANES);
    return lanes;
#endif
}

constexpr ggml_fp16_t HIDDEN = 0xFC00; // Minus infinity.
constexpr int MOST_HEADS = 4;
constexpr size_t PREFETCHED = 4;
// With more cells for each token, ggml's own ways with a long pass or a lone token are as fast.
constexpr int64_t MOST_CELLS = 512;
constexpr int64_t LONG_PASS = 64;

struct Cell {
    int32_t index;
    float bias;
};

template <typename T = Lanes> T * row(const ggml_tensor * tensor, int64_t i1, int64_t i2) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor->data) + i1 * tensor->nb[1] + i2 * tensor->nb[2]);
}

void list_cells(const ggml_tensor * mask, int64_t token, int64_t count, std::vector<Cell> & cells) {
    const ggml_fp16_t * biases = row<ggml_fp16_t>(mask, token, 0);
    cells.clear();
    for (int32_t index = 0; index < count; index++) {
        if (biases[index] != HIDDEN) {
            cells.push_back({index, biases[index] == 0 ? 0.0f : ggml_fp16_to_fp32(biases[index])});
        }
    }
}

// What HEADS adjacent heads of one token, which share their keys and values, attend to.
template <typename Cached, int HEADS> struct Group {
    const ggml_tensor * node;
    int64_t token;
    int64_t head;
    int64_t shared;
    const std::vector<Cell> & cells;
    // For each head, one for each cell.
    float * weights;

    void score(float scale) const {
        const ggml_tensor * keys = node->src[1];
        for (size_t cell = 0; cell < cells.size(); cell++) {
            const Cached * key = row<Cached>(keys, cells[cell].index, shared);
            const int32_t later = cells[std::min(cell + PREFETCHED, cells.size() - 1)].index;
            Lanes sums[HEADS] = {};
            for (int64_t at = 0; at < keys->ne[0] / LANES; at++) {
                __builtin_prefetch(row<Cached>(keys, later, shared) + at);
                for (int h = 0; h < HEADS; h++) {
                    sums[h] += row(node->src[0], token, head + h)[at] * widen(key[at]);
                }
            }
            for (int h = 0; h < HEADS; h++) {
                const Lanes & s = sums[h];
                const float dot = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
                weights[h * cells.size() + cell] = dot * scale + cells[cell].bias;
            }
        }
    }

    template <int SPAN> void mix(int64_t from, const float * norms) const {
        Lanes sums[HEADS][SPAN] = {};
        for (size_t cell = 0; cell < cells.size(); cell++) {
            const Cached * value = row<Cached>(node->src[2], cells[cell].index, shared) + from;
            const int32_t later = cells[std::min(cell + 2 * PREFETCHED, cells.size() - 1)].index;
            __builtin_prefetch(row<Cached>(node->src[2], later, shared) + from);
            for (int h = 0; h < HEADS; h++) {
                for (int at = 0; at < SPAN; at++) {
                    sums[h][at] += widen(value[at]) * weights[h * cells.size() + cell];
                }
            }
        }
        for (int h = 0; h < HEADS; h++) {
            for (int at = 0; at < SPAN; at++) {
                row(node, head + h, token)[from + at] = sums[h][at] * norms[h];
            }
        }
    }

    void attend(float scale) const {
        score(scale);
        float norms[HEADS] = {};
        for (int h = 0; h < HEADS && !cells.empty(); h++) {
            float * own = weights + h * cells.size();
            norms[h] = 1 / ggml_vec_soft_max_f32(cells.size(), own, own, *std::max_element(own, own + cells.size()));
        }
        const int64_t width = node->ne[0] / LANES;
        for (int64_t from = 0; from < width; from += 2) {
            from + 2 <= width ? mix<2>(from, norms) : mix<1>(from, norms);
        }
    }
};

template <typename Cached> void compute(ggml_tensor * node, int thread, int threads, void *) {
    const ggml_tensor * keys = node->src[1];
    const int64_t tokens = node->ne[2], heads = node->ne[1], group = heads / keys->ne[2];
    const float scale = kernel::parameter(node, 0);

    thread_local std::vector<Cell> cells;
    thread_local std::vector<float> weights;
    // Threads take whole tokens if there are enough, and else even shares of each token's heads.
    const bool by_token = tokens >= 4 * threads;
    const int64_t first = by_token ? 0 : heads * thread / threads, end = by_token ? heads : heads * (thread + 1) / threads;
    for (int64_t token = by_token ? thread : 0; token < tokens && first < end; token += by_token ? threads : 1) {
        list_cells(node->src[3], token, keys->ne[1], cells);
        weights.resize(MOST_HEADS * cells.size());
        for (int64_t head = first, count; head < end; head += count) {
            const int64_t shared = head / group;
            count = std::min<int64_t>({MOST_HEADS, end - head, (shared + 1) * group - head});
            switch (count) {
                case 1: Group<Cached, 1>{node, token, head, shared, cells, weights.data()}.attend(scale); break;
                case 2: Group<Cached, 2>{node, token, head, shared, cells, weights.data()}.attend(scale); break;
                case 3: Group<Cached, 3>{node, token, head, shared, cells, weights.data()}.attend(scale); break;
                default: Group<Cached, MOST_HEADS>{node, token, head, shared, cells, weights.data()}.attend(scale);
            }
        }
    }
}

// Plain attention over an f32 or f16 cache in the CPU's memory, with no ALiBi, cap on scores or sinks.
// Its mask is an input, and so can be read before the graph is computed.
bool is_supported(const ggml_tensor * node) {
    const ggml_tensor *keys = node->src[1], *values = node->src[2], *mask = node->src[3];
    const auto is_plain = [](const ggml_tensor * it, ggml_type type) {
        const size_t size = ggml_type_size(type);
        const bool is_aligned = (reinterpret_cast<uintptr_t>(it->data) | it->nb[1] | it->nb[2]) % (LANES * size) == 0;
        return it->type == type && it->nb[0] == size && it->ne[0] % LANES == 0 && it->ne[3] == 1 && is_aligned;
    };
    const ggml_type cached = keys->type == GGML_TYPE_F16 ? GGML_TYPE_F16 : GGML_TYPE_F32;
    return is_plain(node, GGML_TYPE_F32) && is_plain(node->src[0], GGML_TYPE_F32) &&
           is_plain(keys, cached) && is_plain(values, cached) &&
           keys->ne[2] == values->ne[2] && node->ne[1] % keys->ne[2] == 0 &&
           mask != nullptr && mask->op == GGML_OP_NONE && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 &&
           node->src[4] == nullptr && ggml_get_op_params_f32(node, 1) == 0 && ggml_get_op_params_f32(node, 2) == 0 &&
           kernel::is_on_host(node) && mask->data != nullptr;
}

// Goes by a few evenly spread tokens.
bool is_faster(const ggml_tensor * node) {
    const int64_t tokens = node->ne[2], count = node->src[1]->ne[1], sampled = std::min<int64_t>(tokens, 8);
    int64_t hidden = 0;
    for (int64_t sample = 0; sample < sampled; sample++) {
        const ggml_fp16_t * biases = row<ggml_fp16_t>(node->src[3], (2 * sample + 1) * tokens / (2 * sampled), 0);
        hidden += std::count(biases, biases + count, HIDDEN);
    }
    return (tokens > 1 && tokens < LONG_PASS) || sampled * count - hidden <= sampled * MOST_CELLS;
}

} // namespace

ggml_custom_op_t tl_attention_kernel(const ggml_tensor * node) {
    if (!is_supported(node) || !is_faster(node)) {
        return nullptr;
    }
    return node->src[1]->type == GGML_TYPE_F16 ? compute<Halves> : compute<Lanes>;
}
