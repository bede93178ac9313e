// The product of f32, f16 or bf16 weights with tokens, with AVX2, AVX-512 or NEON.
//
// ggml rounds the tokens to the weights' type first, and sums in an order that depends on the size of the batch. This
// kernel keeps them f32, and gives a token the same bits in any batch. It is faster too, since it works in blocks that
// stay in the caches, and fetches the next weights while it multiplies the present ones.

#include "kernel.h"

#if defined(__AVX2__) || defined(__aarch64__)

#include "ggml-backend.h"
#include "ggml-impl.h"

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#include <algorithm>

namespace {

// A tile is ROWS rows of weights by TOKENS tokens. Its sums and operands just fit the registers.
constexpr int ROWS = 4;

#ifdef __aarch64__
using Lanes = float32x4_t;
constexpr int TOKENS = 6;

Lanes load(const float * at) {
    return vld1q_f32(at);
}
Lanes load(const ggml_fp16_t * at) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at)));
}
Lanes load(const ggml_bf16_t * at) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&at->bits), 16));
}
#elif defined(__AVX512F__)
using Lanes = __m512;
constexpr int TOKENS = 6;

Lanes load(const float * at) {
    return _mm512_loadu_ps(at);
}
Lanes load(const ggml_fp16_t * at) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i *>(at)));
}
Lanes load(const ggml_bf16_t * at) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(at));
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}
__m256 fold(Lanes sum) {
    return _mm512_extractf32x8_ps(sum, 0) + _mm512_extractf32x8_ps(sum, 1);
}
#else
using Lanes = __m256;
constexpr int TOKENS = 3;

Lanes load(const float * at) {
    return _mm256_loadu_ps(at);
}
Lanes load(const ggml_fp16_t * at) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(at)));
}
Lanes load(const ggml_bf16_t * at) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i *>(at));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}
__m256 fold(Lanes sum) {
    return sum;
}
#endif

constexpr int LANES = sizeof(Lanes) / sizeof(float);
constexpr int LINE = 64;
// Rows are cut into spans of at most this many bytes, so that a tile's weights stay in the first cache.
constexpr int64_t SPAN_BYTES = 4 << 10;
// The bytes of tokens that a task keeps in the second cache, and the most rows that it passes over them.
constexpr int64_t BLOCK_BYTES = 192 << 10;
constexpr int64_t BLOCK_ROWS = 96;

int64_t parts(int64_t whole, int64_t part) {
    return (whole + part - 1) / part;
}

// `store` writes the sum of each one's lanes, or adds it to what is there. `pin` keeps a value in a register.
#ifdef __aarch64__
void store(const Lanes (&sums)[ROWS], float * results, bool adds) {
    const Lanes totals = vpaddq_f32(vpaddq_f32(sums[0], sums[1]), vpaddq_f32(sums[2], sums[3]));
    vst1q_f32(results, adds ? vld1q_f32(results) + totals : totals);
}
void pin(Lanes & value) {
    asm("" : "+w"(value));
}
#else
void store(const Lanes (&sums)[ROWS], float * results, bool adds) {
    const auto pair = [](__m256 a, __m256 b) { return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b); };
    const __m256 low = pair(fold(sums[0]), fold(sums[1])), high = pair(fold(sums[2]), fold(sums[3]));
    const __m256 all = _mm256_shuffle_ps(low, high, 0x44) + _mm256_shuffle_ps(low, high, 0xEE);
    const __m128 totals = _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
    _mm_storeu_ps(results, adds ? _mm_loadu_ps(results) + totals : totals);
}
void pin(Lanes & value) {
    asm("" : "+v"(value));
}
#endif

// One span of ROWS rows, and the tokens that are yet to be multiplied with it.
template <typename Weight> struct Strip {
    const Weight * weights;
    const float * tokens;
    float * results;
    // The distances between rows, between tokens, and between their results.
    int64_t width;
    int64_t stride;
    int64_t height;
    int64_t span;
    // Whether earlier spans have left sums in the results.
    bool adds;

    // Takes COUNT tokens, and meanwhile calls `fetch` with each offset into the span.
    template <int COUNT, typename Fetch> void tile(Fetch fetch) {
        Lanes sums[COUNT][ROWS] = {};
        for (int64_t at = 0; at < span; at += LANES) {
            fetch(at);
            Lanes inputs[COUNT];
#pragma GCC unroll 8
            for (int token = 0; token < COUNT; token++) {
                inputs[token] = load(tokens + token * stride + at);
            }
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; row++) {
                Lanes weight = load(weights + row * width + at);
                // Or else the compiler loads it again for each token.
                pin(weight);
#pragma GCC unroll 8
                for (int token = 0; token < COUNT; token++) {
                    sums[token][row] += weight * inputs[token];
                }
            }
        }
#pragma GCC unroll 8
        for (int token = 0; token < COUNT; token++) {
            store(sums[token], results + token * height, adds);
        }
        tokens += COUNT * stride;
        results += COUNT * height;
    }

    template <int COUNT = TOKENS, typename Fetch> void tiles(int64_t count, Fetch fetch) {
        for (; count >= COUNT; count -= COUNT) {
            tile<COUNT>(fetch);
        }
        if constexpr (COUNT > 1) {
            tiles<COUNT - 1>(count, fetch);
        }
    }

    // For one of the last rows, which fill no tile. It stands in for all of a tile's rows, and one result is kept.
    void multiply_alone(int64_t count) const {
        for (int64_t token = 0; token < count; token++) {
            float copies[ROWS];
            Strip{weights, tokens + token * stride, copies, 0, stride, ROWS, span, false}.template tile<1>([](int64_t) {});
            results[token * height] = adds ? results[token * height] + copies[0] : copies[0];
        }
    }

    // The addresses to fetch are integers, since behind the last strip they are outside the weights.
    void multiply(int64_t count) {
        const uintptr_t pitch = width * sizeof(Weight), next = reinterpret_cast<uintptr_t>(weights) + ROWS * pitch;
        const auto fetch = [](uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void *>(address), 0, 2); };
        if (count >= ROWS * TOKENS) {
            for (int row = 0; row < ROWS; row++) {
                tile<TOKENS>([&](int64_t at) { fetch(next + row * pitch + at * sizeof(Weight)); });
            }
            tiles(count - ROWS * TOKENS, [](int64_t) {});
        } else if (span == width) {
            tiles(count, [&](int64_t at) {
                for (size_t line = 0; line < ROWS * LANES * sizeof(Weight); line += LINE) {
                    fetch(next + ROWS * at * sizeof(Weight) + line);
                }
            });
        } else {
            tiles(count, [&](int64_t at) {
                for (int row = 0; row < ROWS; row++) {
                    fetch(next + row * pitch + at * sizeof(Weight));
                }
            });
        }
    }
};

template <typename Weight> void compute(ggml_tensor * node, int, int threads, void *) {
    const auto * weights = static_cast<const Weight *>(node->src[0]->data);
    const auto * tokens = static_cast<const float *>(node->src[1]->data);
    const int64_t width = node->src[0]->ne[0], height = node->ne[0], count = ggml_nrows(node);
    const int64_t stride = ggml_is_contiguous(node->src[1]) ? width : node->src[1]->nb[1] / sizeof(float);
    // Only the span decides the order of a sum, and it depends on the weights alone.
    const int64_t span = LANES * parts(width / LANES, parts(width * sizeof(Weight), SPAN_BYTES));
    const int64_t most_tokens = BLOCK_BYTES / (span * sizeof(float));
    const int64_t block_tokens = TOKENS * parts(parts(count, parts(count, most_tokens)), TOKENS);
    const int64_t token_blocks = parts(count, block_tokens);
    // Several tasks for each thread, so that one which is held up is made up for by the others.
    const int64_t block_rows = std::min(BLOCK_ROWS, ROWS * parts(parts(height, ROWS), parts(6 * threads, token_blocks)));
    const int64_t row_blocks = parts(height, block_rows), tiled = height - height % ROWS;

    for (int64_t task; (task = kernel::next_task(node)) < row_blocks * token_blocks;) {
        const int64_t top = task % row_blocks * block_rows, first = task / row_blocks * block_tokens;
        for (int64_t at = 0; at < width; at += span) {
            for (int64_t row = top; row < std::min(top + block_rows, height); row += row < tiled ? ROWS : 1) {
                float * results = static_cast<float *>(node->data) + first * height + row;
                Strip<Weight> strip{weights + row * width + at, tokens + first * stride + at, results, width, stride, height,
                                    std::min(span, width - at), at > 0};
                const int64_t taken = std::min(block_tokens, count - first);
                row < tiled ? strip.multiply(taken) : strip.multiply_alone(taken);
            }
        }
    }
}

} // namespace

ggml_custom_op_t tl_product_kernel(const ggml_tensor * node) {
    const ggml_tensor *weights = node->src[0], *tokens = node->src[1];
    // A backend such as BLAS computes in the CPU's memory too, and aborts on a custom operation.
    static const bool has_rival = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL) != nullptr;
    const bool has_hint = ggml_get_op_params_i32(node, 1) != 0;
    const bool is_here = !ggml_is_empty(node) && kernel::is_on_host(node) && kernel::is_on_host(weights) &&
                         kernel::is_on_host(tokens);
    const bool are_weights_tiled = ggml_is_matrix(weights) && ggml_is_contiguous(weights) && weights->ne[0] > 0 &&
                                   weights->ne[0] % LANES == 0;
    const bool are_tokens_rows = tokens->type == GGML_TYPE_F32 && tokens->nb[0] == sizeof(float) &&
                                 (ggml_is_matrix(tokens) || ggml_is_contiguous(tokens));
    if (has_rival || has_hint || !is_here || !are_weights_tiled || !are_tokens_rows || !ggml_is_contiguous(node)) {
        return nullptr;
    }
    switch (weights->type) {
        case GGML_TYPE_F32: return compute<float>;
        case GGML_TYPE_F16: return compute<ggml_fp16_t>;
        case GGML_TYPE_BF16: return compute<ggml_bf16_t>;
        default: return nullptr;
    }
}

#else

ggml_custom_op_t tl_product_kernel(const ggml_tensor *) {
    return nullptr;
}

#endif
