// The product of float weights with tokens, with both rounded to bf16. The sums are f32.

#include "panel.h"

#ifdef TL_HAS_LANES
// The CPUs with AMX are Intel's, whose vectors multiply bf16 no faster than f32.
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) || (defined(__AVX512BF16__) && !defined(__AMX_TILE__))

namespace kernel {
namespace {

// Each word holds two values in bf16. Adds both products of a lane's values to its sum.
TL_INLINE Floats multiply_add_twice(Words a, Words b, Floats sums) {
#ifdef __aarch64__
    return Floats(vbfdotq_f32(float32x4_t(sums), vreinterpretq_bf16_u32(uint32x4_t(a)), vreinterpretq_bf16_u32(uint32x4_t(b))));
#else
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#endif
}

// Rounds the bits of two f32 values to the nearest bf16, ties to even, and joins them.
template <typename Bits> TL_INLINE Bits join(Bits first, Bits second) {
    const auto round = [](Bits bits) { return bits + 0x7FFF + (bits >> 16 & 1); };
    return round(first) >> 16 | (round(second) & 0xFFFF0000);
}

// Lane r of word w has the weights `from + 2 * w` and the next one of row r.
TL_INLINE Vectors<Words, LANES> load_words(const Panel & panel, int vector, int from) {
    const char * rows = panel.rows + vector * LANES * panel.pitch;
    Vectors<Words, LANES> words;
    if (panel.type == GGML_TYPE_F32) {
        TL_UNROLL for (int half = 0; half < 2; half++) {
            const auto columns = load_square(rows + (from + half * LANES) * sizeof(float), panel.pitch);
            TL_UNROLL for (int k = 0; k < LANES; k += 2) {
                words[(half * LANES + k) / 2] = join(columns[k], columns[k + 1]);
            }
        }
        return words;
    }
    words = load_square(rows + from * sizeof(uint16_t), panel.pitch);
    if (panel.type == GGML_TYPE_F16) {
        TL_UNROLL for (int word = 0; word < LANES; word++) {
            const auto both = widen_halves(words[word]);
            words[word] = join(Words(both[0]), Words(both[1]));
        }
    }
    return words;
}

struct InBf16 {
    static constexpr int ROWS = 2 * LANES;

    // The padding puts a tile's tokens in different sets of the cache.
    struct alignas(64) Packed {
        uint32_t values[SPAN / 2 + 16];
    };

    static void pack(const float * input, int depth, Packed & packed) {
        uint32_t bits[SPAN] = {};
        std::memcpy(bits, input, depth * sizeof(float));
        for (int word = 0; word < SPAN / 2; word++) {
            packed.values[word] = join(bits[2 * word], bits[2 * word + 1]);
        }
    }

    [[gnu::flatten]] static void multiply(Panel panel, const Packed * packed, const Results & results) {
        Vectors<Words, 2> weights[SPAN / 2];
        for (int from = 0; from < panel.depth; from += 2 * LANES) {
            panel.ahead.fetch(1);
            for (int vector = 0; vector < 2; vector++) {
                const auto words = load_words(panel, vector, from);
                TL_UNROLL for (int word = 0; word < LANES; word++) {
                    weights[from / 2 + word][vector] = words[word];
                }
            }
        }
        multiply_tiles<multiply_add_twice>(weights, panel.depth / 2, packed, panel.ahead, results);
    }
};

} // namespace

void (*const multiply_bf16)(const Task &) = multiply_by_panels<InBf16>;

} // namespace kernel

#else

void (*const kernel::multiply_bf16)(const Task &) = nullptr;

#endif
#endif
