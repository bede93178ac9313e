// The product of quantised weights with tokens that are rounded to 8 bits, in runs of 32 that share an f32 scale.

#include "panel.h"
#include "tile.h"

#ifdef TL_HAS_LANES
#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)

void (*const kernel::multiply_integers)(const Task &) = nullptr;

#else

namespace kernel {
namespace {

// A `Dot<BITS>` sums the products of quads of codes with quads of a token's bytes. With IS_CENTRED it takes 128 off
// each code, so that the offset is not needed. `Weights` are quads as it wants them. QUADS of them make a group.
#ifdef __aarch64__

template <int BITS, int QUADS> struct Dot {
    static constexpr bool IS_CENTRED = BITS == 8;
    struct Weights {
        Words bytes;
        Weights() = default;
        TL_INLINE explicit Weights(Words codes) : bytes(IS_CENTRED ? codes ^ 0x80808080 : codes) {}
    };
    Integers sum;

    TL_INLINE void add(int quad, const Weights & weights, Words token) {
        sum = Integers(vdotq_s32(int32x4_t(quad == 0 ? Integers{} : sum), int8x16_t(weights.bytes), int8x16_t(token)));
    }
};

#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)

template <int BITS, int QUADS> struct Dot {
    static constexpr bool IS_CENTRED = false;
    using Weights = Words;
    Integers sum;

    TL_INLINE void add(int quad, Weights weights, Words token) {
        const Native before = Native(quad == 0 ? Integers{} : sum);
#ifdef __AVX512VNNI__
        sum = Integers(_mm512_dpbusd_epi32(before, Native(weights), Native(token)));
#else
        sum = Integers(_mm256_dpbusd_avx_epi32(before, Native(weights), Native(token)));
#endif
    }
};

#else

// Here two products at a time are summed in 16 bits. Codes of 8 bits would overflow that, so they give their signs to the token.
template <int BITS, int QUADS> struct Dot {
    static constexpr bool IS_CENTRED = BITS == 8;
    // So many quads fit in 16 bits.
    static constexpr int RUN = std::clamp(128 >> BITS, 1, QUADS);
    struct Weights {
        Native signs, sizes;
        Weights() = default;
        TL_INLINE explicit Weights(Words codes)
            : signs(Native(codes ^ 0x80808080)), sizes(IS_CENTRED ? TL_X86(abs_epi8)(signs) : Native(codes)) {}
    };
    Integers sum;
    Native run;

    TL_INLINE static Native with_signs(Native bytes, Native signs) {
#ifdef __AVX512F__
        return _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), Native{}, bytes);
#else
        return _mm256_sign_epi8(bytes, signs);
#endif
    }

    TL_INLINE void add(int quad, const Weights & weights, Words token) {
        const Native pairs = TL_X86(maddubs_epi16)(weights.sizes, IS_CENTRED ? with_signs(Native(token), weights.signs) : Native(token));
        run = quad % RUN == 0 ? pairs : TL_X86(add_epi16)(run, pairs);
        pin(run);
        if ((quad + 1) % RUN == 0) {
            const Integers wide = Integers(TL_X86(madd_epi16)(run, TL_X86(set1_epi16)(1)));
            sum = quad < RUN ? wide : sum + wide;
            pin(sum);
        }
    }
};

#endif

template <int GROUP, int BITS> struct InIntegers {
    static constexpr int ROWS = 2 * LANES, TOKENS = REGISTERS == 32 ? 6 : 4, QUADS = GROUP / 4;
    using Sum = Dot<BITS, QUADS>;

    // For each group: the token's bytes, their scale, and the sum of what they stand for.
    struct Group {
        int8_t bytes[GROUP];
        float scale;
        float total;
    };
    struct Packed {
        Group groups[SPAN / GROUP];
    };

    // These loops take floats as their bits, so that the compiler can use vectors.
    static void pack(const float * input, int depth, Packed & packed) {
        Group * group = packed.groups;
        for (const float * run = input; run < input + depth; run += STEP) {
            uint32_t largest = 0;
            _Pragma("GCC unroll 1") for (int at = 0; at < STEP; at++) {
                largest = std::max(largest, load<uint32_t>(run + at) & 0x7FFFFFFF);
            }
            const float scale = load<float>(&largest) / 127, inverse = largest == 0 ? 0 : 1 / scale;
            // Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
            float shifted[STEP];
            for (int at = 0; at < STEP; at += LANES) {
                store(shifted + at, multiply_add(load<Floats>(run + at), broadcast(inverse), broadcast(0x1.8p23f)));
            }
            for (const float * own = shifted; own < shifted + STEP; own += GROUP, group++) {
                int total = 0;
                _Pragma("GCC unroll 1") for (int at = 0; at < GROUP; at++) {
                    total += group->bytes[at] = int8_t(load<uint32_t>(own + at));
                }
                group->scale = scale;
                group->total = scale * total;
            }
        }
    }

    template <int COUNT>
    [[gnu::noinline]] static void tile(const Codes * codes, int depth, const Packed * packed, int first, const Results & results) {
        TL_UNROLL for (int token = 0; token < COUNT; token++) {
            results.fetch(first + token, 0);
            results.fetch(first + token, 1);
        }
        packed += first;
        Pair sums[COUNT] = {};
        for (int group = 0; group < depth / GROUP; group++) {
            Sum dots[COUNT][2];
            TL_UNROLL for (int quad = 0; quad < QUADS; quad++) {
                const typename Sum::Weights low(codes[0].quads[group * QUADS + quad]), high(codes[1].quads[group * QUADS + quad]);
                TL_UNROLL for (int token = 0; token < COUNT; token++) {
                    const Words bytes = Words{} + load<uint32_t>(packed[token].groups[group].bytes + 4 * quad);
                    dots[token][0].add(quad, low, bytes);
                    dots[token][1].add(quad, high, bytes);
                }
            }
            TL_UNROLL for (int at = 0; at < 2 * COUNT; at++) {
                const Group & own = packed[at / 2].groups[group];
                Floats & sum = sums[at / 2][at % 2];
                sum = multiply_add(to_floats(dots[at / 2][at % 2].sum), codes[at % 2].scales[group] * own.scale, sum);
                if (!Sum::IS_CENTRED) {
                    sum = multiply_add(codes[at % 2].offsets[group], broadcast(own.total), sum);
                }
            }
        }
        TL_UNROLL for (int at = 0; at < 2 * COUNT; at++) {
            results.put(first + at / 2, at % 2, sums[at / 2][at % 2]);
        }
    }

    static void multiply(Panel panel, const Packed * packed, const Results & results) {
        Codes codes[2];
        const int calls = 2 + (results.count + TOKENS - 1) / TOKENS, parts = (ROWS + calls - 1) / calls;
        for (int vector = 0; vector < 2; vector++) {
            panel.ahead.fetch(parts);
            panel.coding->unpack(panel.rows + vector * LANES * panel.pitch, panel.pitch, panel.depth, codes[vector]);
        }
        for_each_tile<TOKENS>(0, results.count, [&](int first, auto size) {
            panel.ahead.fetch(parts);
            tile<size()>(codes, panel.depth, packed, first, results);
        });
    }
};

void multiply(const Task & task) {
    const Coding & coding = *coding_of(task.type);
    if (coding.group == 16) {
        coding.bits <= 4 ? multiply_by_panels<InIntegers<16, 4>>(task) : multiply_by_panels<InIntegers<16, 6>>(task);
    } else if (coding.bits <= 5) {
        coding.bits <= 4 ? multiply_by_panels<InIntegers<32, 4>>(task) : multiply_by_panels<InIntegers<32, 5>>(task);
    } else {
        multiply_by_panels<InIntegers<32, 8>>(task);
    }
}

} // namespace

void (*const multiply_integers)(const Task &) = multiply;

} // namespace kernel

#endif
#endif
