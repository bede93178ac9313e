// Unpacks ggml's blocks of quantised weights, LANES rows at a time. ggml-common.h defines the blocks.

#include "codes.h"

#ifdef TL_HAS_LANES

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace kernel {
namespace {

// Some bits of each byte, from bit `first` on, moved to bit `place`.
TL_INLINE Words field(Words words, int first, int count, int place = 0) {
    const Words moved = first > place ? words >> (first - place) : words << (place - first);
    return moved & 0x01010101u * (((1u << count) - 1) << place);
}

// The same block of each row, and where its codes go.
struct Blocks {
    const char * at;
    ptrdiff_t pitch;
    Words * quads;
    Floats * scales;
    Floats * offsets;

    TL_INLINE FourWords words(size_t offset) const {
        return load_four_columns([&](int row) { return at + offset + row * pitch; });
    }
    // The two f16 values that a block starts with.
    TL_INLINE Vectors<Floats, 2> first_halves() const { return widen_halves(words(0)[0]); }
    // The two that it ends in.
    template <typename Block> TL_INLINE Vectors<Floats, 2> last_halves() const {
        return widen_halves(words(sizeof(Block) - 16)[3]);
    }

    TL_INLINE void set_group(int group, Floats scale, Floats offset) const {
        scales[group] = scale;
        offsets[group] = offset;
    }
    // For a group whose code `zero` stands for 0.
    TL_INLINE void set_group(int group, Floats scale, float zero) const { set_group(group, scale, scale * -zero); }

    // 16 bytes that hold a group's first 16 codes in their low halves, and the rest in their high halves.
    template <typename Decode> TL_INLINE void set_nibbles(int group, size_t offset, Decode decode) const {
        const FourWords packed = words(offset);
        TL_UNROLL for (int quad = 0; quad < 8; quad++) {
            quads[8 * group + quad] = decode(field(packed[quad % 4], quad / 4 * 4, 4), quad);
        }
    }
    TL_INLINE void set_nibbles(size_t offset) const {
        set_nibbles(0, offset, [](Words nibbles, int) { return nibbles; });
    }
    // The fifth bits are in one word before them.
    TL_INLINE void set_five_bits(size_t offset) const {
        const Words fifths = words(offset - 4)[0];
        // The product spreads four bits over the four bytes.
        set_nibbles(0, offset, [&](Words low, int quad) { return low | field((fifths >> 4 * quad & 15) * 0x204081, 0, 1, 4); });
    }
    // The nibbles are places in a table of signed values, to which `zero` is added.
    TL_INLINE void set_looked_up(int group, size_t offset, const int8_t * values, uint8_t zero) const {
        using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
        const Words table = Words(Bytes(repeat_piece(values)) + zero);
        set_nibbles(group, offset, [&](Words places, int) { return pick_bytes(table, places); });
    }
};

template <typename Block> void unpack_block(const Blocks & blocks);

template <> TL_INLINE void unpack_block<block_q4_0>(const Blocks & blocks) {
    blocks.set_group(0, blocks.first_halves()[0], 8);
    blocks.set_nibbles(offsetof(block_q4_0, qs));
}

template <> TL_INLINE void unpack_block<block_q4_1>(const Blocks & blocks) {
    const auto halves = blocks.first_halves();
    blocks.set_group(0, halves[0], halves[1]);
    blocks.set_nibbles(offsetof(block_q4_1, qs));
}

template <> TL_INLINE void unpack_block<block_q5_0>(const Blocks & blocks) {
    blocks.set_group(0, blocks.first_halves()[0], 16);
    blocks.set_five_bits(offsetof(block_q5_0, qs));
}

template <> TL_INLINE void unpack_block<block_q5_1>(const Blocks & blocks) {
    const auto halves = blocks.first_halves();
    blocks.set_group(0, halves[0], halves[1]);
    blocks.set_five_bits(offsetof(block_q5_1, qs));
}

template <> TL_INLINE void unpack_block<block_q8_0>(const Blocks & blocks) {
    blocks.set_group(0, blocks.first_halves()[0], 128);
    TL_UNROLL for (int half = 0; half < 2; half++) {
        const FourWords values = blocks.words(offsetof(block_q8_0, qs) + 16 * half);
        TL_UNROLL for (int word = 0; word < 4; word++) {
            blocks.quads[4 * half + word] = values[word] ^ 0x80808080;
        }
    }
}

template <> TL_INLINE void unpack_block<block_iq4_nl>(const Blocks & blocks) {
    blocks.set_group(0, blocks.first_halves()[0], 128);
    blocks.set_looked_up(0, offsetof(block_iq4_nl, qs), kvalues_iq4nl, 128);
}

template <> TL_INLINE void unpack_block<block_iq4_xs>(const Blocks & blocks) {
    const FourWords head = blocks.words(0);
    const Floats unit = widen_halves(head[0])[0];
    for (int group = 0; group < 8; group++) {
        const Words scale = (head[1] >> 4 * group & 15) | (head[0] >> (16 + 2 * group) & 3) << 4;
        blocks.set_group(group, unit * to_floats(Integers(scale) - 32), 128);
        blocks.set_looked_up(group, offsetof(block_iq4_xs, qs) + 16 * group, kvalues_iq4nl, 128);
    }
}

template <> TL_INLINE void unpack_block<block_mxfp4>(const Blocks & blocks) {
    // The scale is 2^(exponent - 128), since the table has twice the values. The two smallest are subnormal.
    const Integers exponent = byte_of(blocks.words(0)[0], 0);
    blocks.set_group(0, Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23), 12);
    blocks.set_looked_up(0, offsetof(block_mxfp4, qs), kvalues_mxfp4, 12);
}

// In q2_K and q3_K, 32 bytes hold the two low bits of four runs of 32 codes. `high(run, word)` gives the third.
template <typename High> TL_INLINE void set_two_bits(const Blocks & blocks, size_t offset, int half, High high) {
    for (int part = 0; part < 2; part++) {
        const FourWords low = blocks.words(offset + 32 * part + 16 * half);
        TL_UNROLL for (int at = 0; at < 16; at++) {
            const int run = 4 * part + at / 4, word = at % 4;
            blocks.quads[8 * run + 4 * half + word] = field(low[word], at / 4 * 2, 2) | high(run, word);
        }
    }
}

template <> TL_INLINE void unpack_block<block_q2_K>(const Blocks & blocks) {
    const auto units = blocks.last_halves<block_q2_K>();
    const FourWords both = blocks.words(offsetof(block_q2_K, scales));
    TL_UNROLL for (int group = 0; group < 16; group++) {
        const Integers byte = byte_of(both[group / 4], group % 4);
        blocks.set_group(group, units[0] * to_floats(byte & 15), -units[1] * to_floats(byte >> 4));
    }
    for (int half = 0; half < 2; half++) {
        set_two_bits(blocks, offsetof(block_q2_K, qs), half, [](int, int) { return Words{}; });
    }
}

template <> TL_INLINE void unpack_block<block_q3_K>(const Blocks & blocks) {
    const Floats unit = blocks.last_halves<block_q3_K>()[1];
    // The scales' 12 bytes are words 1 to 3, so that nothing behind the block is read.
    const FourWords packed = blocks.words(offsetof(block_q3_K, scales) - 4);
    TL_UNROLL for (int group = 0; group < 16; group++) {
        const int word = group / 4;
        const Words scales = field(packed[1 + word % 2], word / 2 * 4, 4) | field(packed[3], 2 * word, 2, 4);
        blocks.set_group(group, unit * to_floats(byte_of(scales, group % 4) - 32), 4);
    }
    for (int half = 0; half < 2; half++) {
        const FourWords high = blocks.words(offsetof(block_q3_K, hmask) + 16 * half);
        set_two_bits(blocks, offsetof(block_q3_K, qs), half, [&](int run, int word) { return field(high[word], run, 1, 2); });
    }
}

// q4_K and q5_K start with two f16 units, and eight scales and eight minima of 6 bits each.
TL_INLINE void set_six_bit_groups(const Blocks & blocks) {
    const FourWords head = blocks.words(0);
    const auto units = widen_halves(head[0]);
    const Words scales[] = {field(head[1], 0, 6), field(head[3], 0, 4) | field(head[1], 6, 2, 4)};
    const Words minima[] = {field(head[2], 0, 6), field(head[3], 4, 4) | field(head[2], 6, 2, 4)};
    TL_UNROLL for (int group = 0; group < 8; group++) {
        const Floats scale = to_floats(byte_of(scales[group / 4], group % 4));
        blocks.set_group(group, units[0] * scale, -units[1] * to_floats(byte_of(minima[group / 4], group % 4)));
    }
}

// In both, 32 bytes hold the four low bits of two runs of 32 codes.
template <typename High> TL_INLINE void set_four_bits(const Blocks & blocks, size_t offset, int half, High high) {
    TL_UNROLL for (int part = 0; part < 4; part++) {
        const FourWords low = blocks.words(offset + 32 * part + 16 * half);
        TL_UNROLL for (int at = 0; at < 8; at++) {
            const int run = 2 * part + at / 4, word = at % 4;
            blocks.quads[8 * run + 4 * half + word] = field(low[word], at / 4 * 4, 4) | high(run, word);
        }
    }
}

template <> TL_INLINE void unpack_block<block_q4_K>(const Blocks & blocks) {
    set_six_bit_groups(blocks);
    for (int half = 0; half < 2; half++) {
        set_four_bits(blocks, offsetof(block_q4_K, qs), half, [](int, int) { return Words{}; });
    }
}

template <> TL_INLINE void unpack_block<block_q5_K>(const Blocks & blocks) {
    set_six_bit_groups(blocks);
    for (int half = 0; half < 2; half++) {
        const FourWords high = blocks.words(offsetof(block_q5_K, qh) + 16 * half);
        set_four_bits(blocks, offsetof(block_q5_K, qs), half, [&](int run, int word) { return field(high[word], run, 1, 4); });
    }
}

template <> TL_INLINE void unpack_block<block_q6_K>(const Blocks & blocks) {
    const Floats unit = blocks.last_halves<block_q6_K>()[1];
    const FourWords scales = blocks.words(offsetof(block_q6_K, scales));
    TL_UNROLL for (int group = 0; group < 16; group++) {
        const Integers scale = Integers(scales[group / 4] << (24 - group % 4 * 8)) >> 24;
        blocks.set_group(group, unit * to_floats(scale), 32);
    }
    // Four runs of 32 codes have their low bits in 64 bytes, and their high bits in 32.
    for (int part = 0; part < 2; part++) {
        for (int half = 0; half < 2; half++) {
            const size_t first = offsetof(block_q6_K, ql) + 64 * part + 16 * half;
            const FourWords low[] = {blocks.words(first), blocks.words(first + 32)};
            const FourWords high = blocks.words(offsetof(block_q6_K, qh) + 32 * part + 16 * half);
            TL_UNROLL for (int at = 0; at < 16; at++) {
                const int run = at % 4, word = at / 4;
                const Words quad = field(low[run % 2][word], run / 2 * 4, 4) | field(high[word], 2 * run, 2, 4);
                blocks.quads[32 * part + 8 * run + 4 * half + word] = quad;
            }
        }
    }
}

template <typename Block, int SIZE, int GROUP> void unpack(const char * rows, ptrdiff_t pitch, int depth, Codes & codes) {
    for (int at = 0; at < depth; at += SIZE, rows += sizeof(Block)) {
        unpack_block<Block>({rows, pitch, codes.quads + at / 4, codes.scales + at / GROUP, codes.offsets + at / GROUP});
    }
}

template <typename Block, int SIZE, int GROUP, int BITS> constexpr Coding CODING = {unpack<Block, SIZE, GROUP>, GROUP, BITS};

} // namespace

const Coding * coding_of(ggml_type type) {
    switch (type) {
        case GGML_TYPE_Q4_0: return &CODING<block_q4_0, QK4_0, 32, 4>;
        case GGML_TYPE_Q4_1: return &CODING<block_q4_1, QK4_1, 32, 4>;
        case GGML_TYPE_Q5_0: return &CODING<block_q5_0, QK5_0, 32, 5>;
        case GGML_TYPE_Q5_1: return &CODING<block_q5_1, QK5_1, 32, 5>;
        case GGML_TYPE_Q8_0: return &CODING<block_q8_0, QK8_0, 32, 8>;
        case GGML_TYPE_Q2_K: return &CODING<block_q2_K, QK_K, 16, 2>;
        case GGML_TYPE_Q3_K: return &CODING<block_q3_K, QK_K, 16, 3>;
        case GGML_TYPE_Q4_K: return &CODING<block_q4_K, QK_K, 32, 4>;
        case GGML_TYPE_Q5_K: return &CODING<block_q5_K, QK_K, 32, 5>;
        case GGML_TYPE_Q6_K: return &CODING<block_q6_K, QK_K, 16, 6>;
        case GGML_TYPE_IQ4_NL: return &CODING<block_iq4_nl, QK4_NL, 32, 8>;
        case GGML_TYPE_IQ4_XS: return &CODING<block_iq4_xs, QK_K, 32, 8>;
        case GGML_TYPE_MXFP4: return &CODING<block_mxfp4, QK_MXFP4, 32, 5>;
        default: return nullptr;
    }
}

} // namespace kernel

#endif
