// The small vector type that the kernels are written over, with AVX2, AVX-512 or NEON.
#pragma once

#if defined(__AVX2__) || defined(__aarch64__)
#define TL_HAS_LANES

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

// Arrays of vectors stay in registers only if their loops are unrolled and their functions inlined.
#define TL_UNROLL _Pragma("GCC unroll 32")
#define TL_INLINE [[gnu::always_inline]] inline

namespace kernel {

#ifdef __aarch64__
constexpr int LANES = 4, REGISTERS = 32;
#elif defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
using Native = __m512i;
using NativeHalves = __m256i;
#define TL_X86(name) _mm512_##name
#else
constexpr int LANES = 8, REGISTERS = 16;
using Native = __m256i;
using NativeHalves = __m128i;
#define TL_X86(name) _mm256_##name
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Integers = int32_t __attribute__((vector_size(4 * LANES)));

// LANES values of 16 bits.
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

// A vector is made of this many pieces of 16 bytes. Moving values within a piece is cheaper than between pieces.
constexpr int PIECES = LANES / 4;

template <typename Vector, int COUNT> struct Vectors {
    Vector all[COUNT];

    Vector & operator[](int index) { return all[index]; }
    const Vector & operator[](int index) const { return all[index]; }
};
using FourWords = Vectors<Words, 4>;

template <typename T> TL_INLINE T load(const void * at) {
    T value;
    std::memcpy(&value, at, sizeof(value));
    return value;
}

TL_INLINE void store(void * at, Floats value) {
    std::memcpy(at, &value, sizeof(value));
}

TL_INLINE Floats broadcast(float value) {
    return value - Floats{};
}

TL_INLINE Floats to_floats(Integers values) {
    return __builtin_convertvector(values, Floats);
}

// What each instruction set provides:
//
// multiply_add(a, b, c)    a * b + c, rounded once
// rounded(values)          to the nearest integers
// load_halves(address)     lane i is at `address(i)`, and each eight lanes are adjacent
// from_f16(halves), from_bf16(halves)
// zip_halves(a, b)         interleaves the 16-bit values of each piece: first their low four, then their high four
// load_pieces(address)     piece i is the 16 bytes at `address(i)`
// transpose_words(four)    transposes the 4 by 4 words in each piece
// transpose_pieces(all)    transposes the PIECES by PIECES pieces
// pick_bytes(from, which)  byte `which` of the same piece of `from`, or 0 where `which` is 0x80
// widen_halves(words)      the f16 values in the low halves of the words, and those in the high halves
// pin(value)               keeps the compiler from loading the value again or reordering its sum
#ifdef __aarch64__

TL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

TL_INLINE Floats rounded(Floats values) {
    return Floats(vrndnq_f32(float32x4_t(values)));
}

template <typename Address> TL_INLINE Halves load_halves(Address address) {
    return load<Halves>(address(0));
}

TL_INLINE Floats from_f16(Halves halves) {
    return Floats(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(halves))));
}

TL_INLINE Floats from_bf16(Halves halves) {
    return Floats(vshll_n_u16(uint16x4_t(halves), 16));
}

TL_INLINE Vectors<Words, 2> zip_halves(Words a, Words b) {
    return {Words(vzip1q_u16(uint16x8_t(a), uint16x8_t(b))), Words(vzip2q_u16(uint16x8_t(a), uint16x8_t(b)))};
}

template <typename Address> TL_INLINE Words load_pieces(Address address) {
    return load<Words>(address(0));
}

TL_INLINE FourWords transpose_words(const FourWords & rows) {
    const uint32x4x2_t even = vzipq_u32(uint32x4_t(rows[0]), uint32x4_t(rows[2]));
    const uint32x4x2_t odd = vzipq_u32(uint32x4_t(rows[1]), uint32x4_t(rows[3]));
    const uint32x4x2_t low = vzipq_u32(even.val[0], odd.val[0]), high = vzipq_u32(even.val[1], odd.val[1]);
    return {Words(low.val[0]), Words(low.val[1]), Words(high.val[0]), Words(high.val[1])};
}

TL_INLINE Vectors<Words, PIECES> transpose_pieces(const Vectors<Words, PIECES> & rows) {
    return rows;
}

TL_INLINE Words pick_bytes(Words from, Words which) {
    return Words(vqtbl1q_u8(uint8x16_t(from), uint8x16_t(which)));
}

TL_INLINE Vectors<Floats, 2> widen_halves(Words words) {
    const uint16x4_t low = vmovn_u32(uint32x4_t(words)), high = vshrn_n_u32(uint32x4_t(words), 16);
    return {Floats(vcvt_f32_f16(vreinterpret_f16_u16(low))), Floats(vcvt_f32_f16(vreinterpret_f16_u16(high)))};
}

template <typename Vector> TL_INLINE void pin(Vector & value) {
    asm("" : "+w"(value));
}

#else

TL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return TL_X86(fmadd_ps)(a, b, c);
}

TL_INLINE Floats from_f16(Halves halves) {
    return TL_X86(cvtph_ps)(NativeHalves(halves));
}

TL_INLINE Floats from_bf16(Halves halves) {
    return Floats(Words(TL_X86(cvtepu16_epi32)(NativeHalves(halves))) << 16);
}

TL_INLINE Vectors<Words, 2> zip_halves(Words a, Words b) {
    return {Words(TL_X86(unpacklo_epi16)(Native(a), Native(b))), Words(TL_X86(unpackhi_epi16)(Native(a), Native(b)))};
}

TL_INLINE FourWords transpose_words(const FourWords & rows) {
    const Native a = Native(rows[0]), b = Native(rows[1]), c = Native(rows[2]), d = Native(rows[3]);
    const Native low_ab = TL_X86(unpacklo_epi32)(a, b), high_ab = TL_X86(unpackhi_epi32)(a, b);
    const Native low_cd = TL_X86(unpacklo_epi32)(c, d), high_cd = TL_X86(unpackhi_epi32)(c, d);
    return {Words(TL_X86(unpacklo_epi64)(low_ab, low_cd)), Words(TL_X86(unpackhi_epi64)(low_ab, low_cd)),
            Words(TL_X86(unpacklo_epi64)(high_ab, high_cd)), Words(TL_X86(unpackhi_epi64)(high_ab, high_cd))};
}

TL_INLINE Words pick_bytes(Words from, Words which) {
    return Words(TL_X86(shuffle_epi8)(Native(from), Native(which)));
}

template <typename Vector> TL_INLINE void pin(Vector & value) {
    asm("" : "+v"(value));
}

#ifdef __AVX512F__

TL_INLINE Floats rounded(Floats values) {
    return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

template <typename Address> TL_INLINE Halves load_halves(Address address) {
    return Halves(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(address(0))), load<__m128i>(address(8)), 1));
}

template <typename Address> TL_INLINE Words load_pieces(Address address) {
    Native all = _mm512_castsi128_si512(load<__m128i>(address(0)));
    all = _mm512_inserti32x4(all, load<__m128i>(address(1)), 1);
    all = _mm512_inserti32x4(all, load<__m128i>(address(2)), 2);
    return Words(_mm512_inserti32x4(all, load<__m128i>(address(3)), 3));
}

TL_INLINE Vectors<Words, PIECES> transpose_pieces(const Vectors<Words, PIECES> & rows) {
    const auto even = [](Words a, Words b) { return Words(_mm512_shuffle_i32x4(Native(a), Native(b), 0x88)); };
    const auto odd = [](Words a, Words b) { return Words(_mm512_shuffle_i32x4(Native(a), Native(b), 0xDD)); };
    const Words a = even(rows[0], rows[1]), b = even(rows[2], rows[3]), c = odd(rows[0], rows[1]), d = odd(rows[2], rows[3]);
    return {even(a, b), even(c, d), odd(a, b), odd(c, d)};
}

TL_INLINE Vectors<Floats, 2> widen_halves(Words words) {
    return {_mm512_cvtph_ps(_mm512_cvtepi32_epi16(Native(words))), _mm512_cvtph_ps(_mm512_cvtepi32_epi16(Native(words >> 16)))};
}

#else

TL_INLINE Floats rounded(Floats values) {
    return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

template <typename Address> TL_INLINE Halves load_halves(Address address) {
    return load<Halves>(address(0));
}

template <typename Address> TL_INLINE Words load_pieces(Address address) {
    return Words(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(address(0))), load<__m128i>(address(1)), 1));
}

TL_INLINE Vectors<Words, PIECES> transpose_pieces(const Vectors<Words, PIECES> & rows) {
    const Native a = Native(rows[0]), b = Native(rows[1]);
    return {Words(_mm256_inserti128_si256(a, _mm256_castsi256_si128(b), 1)), Words(_mm256_permute2x128_si256(a, b, 0x31))};
}

TL_INLINE Vectors<Floats, 2> widen_halves(Words words) {
    const Words lows_first = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A, 0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
    const Native sorted = _mm256_permute4x64_epi64(Native(pick_bytes(words, lows_first)), 0xD8);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1))};
}

#endif
#endif

// The same 16 bytes in every piece.
TL_INLINE Words repeat_piece(const void * bytes) {
    return load_pieces([&](int) { return bytes; });
}

// Byte `index` of each word.
TL_INLINE Integers byte_of(Words words, int index) {
    if (index == 0 || index == 3) {
        return Integers(words >> 8 * index & 0xFF);
    }
    Words which;
    TL_UNROLL for (int lane = 0; lane < LANES; lane++) {
        which[lane] = 0x80808000 | (lane % 4 * 4 + index);
    }
    return Integers(pick_bytes(words, which));
}

// Lane r of result w is word w of the row at `address(r)`.
template <typename Address> TL_INLINE FourWords load_four_columns(Address address) {
    FourWords rows;
    TL_UNROLL for (int row = 0; row < 4; row++) {
        rows[row] = load_pieces([&](int piece) { return address(row + 4 * piece); });
    }
    return transpose_words(rows);
}

// The same for LANES words of rows that are `pitch` bytes apart. It reads each row only once,
// which matters where a pitch of 2^n puts all rows in one set of the cache.
TL_INLINE Vectors<Words, LANES> load_square(const char * at, ptrdiff_t pitch) {
    FourWords bands[PIECES];
    TL_UNROLL for (int band = 0; band < PIECES; band++) {
        TL_UNROLL for (int row = 0; row < 4; row++) {
            bands[band][row] = load<Words>(at + (4 * band + row) * pitch);
        }
        bands[band] = transpose_words(bands[band]);
    }
    Vectors<Words, LANES> columns;
    TL_UNROLL for (int word = 0; word < 4; word++) {
        Vectors<Words, PIECES> pieces;
        TL_UNROLL for (int band = 0; band < PIECES; band++) {
            pieces[band] = bands[band][word];
        }
        pieces = transpose_pieces(pieces);
        TL_UNROLL for (int piece = 0; piece < PIECES; piece++) {
            columns[4 * piece + word] = pieces[piece];
        }
    }
    return columns;
}

} // namespace kernel

#endif
