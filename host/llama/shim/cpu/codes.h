// Quantised weights in one form, whatever their type: a weight is `scale * code + offset`.
#pragma once

#include "ggml.h"
#include "lanes.h"

#ifdef TL_HAS_LANES

namespace kernel {

// A product takes rows in spans of this many weights, which every type's block divides.
constexpr int SPAN = 256;

// One span of LANES rows, with a row in each lane.
struct Codes {
    // A word has the codes of four adjacent weights, as unsigned bytes.
    Words quads[SPAN / 4];
    // One of each for every group of weights.
    Floats scales[SPAN / 16];
    Floats offsets[SPAN / 16];
};

struct Coding {
    // Unpacks `depth` weights of rows that are `pitch` bytes apart.
    void (*unpack)(const char * rows, ptrdiff_t pitch, int depth, Codes & codes);
    // The weights that share a scale and an offset: 16 or 32.
    int group;
    // The bits that a code takes. With 8, the offset is always -128 times the scale.
    int bits;
};

// Null for the floats and the rare types.
const Coding * coding_of(ggml_type type);

} // namespace kernel

#endif
