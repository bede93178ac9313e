// ggml's products of weights with tokens, MUL_MAT and MUL_MAT_ID, as our kernels see them.
#pragma once

#include "kernel.h"

namespace kernel {

// Whether the CPU holds all of the product, laid out as our kernels need it.
bool can_take_product(const ggml_tensor * node);
// Null unless the weights are quantised.
ggml_custom_op_t plain_product(const ggml_tensor * node);

inline bool can_dequantise(ggml_type type) {
    return ggml_is_quantized(type) && ggml_get_type_traits(type)->to_float != nullptr;
}

struct Token {
    const float * input;
    float * output;
};

// Calls `take(matrix, token)` for each row of the result. A node has several matrices if it has experts, or one for each head.
template <typename Take> void for_each_token(const ggml_tensor * node, Take take) {
    const ggml_tensor *weights = node->src[0], *inputs = node->src[1], *experts = node->src[2];
    for (int64_t i3 = 0; i3 < node->ne[3]; i3++) {
        for (int64_t i2 = 0; i2 < node->ne[2]; i2++) {
            for (int64_t i1 = 0; i1 < node->ne[1]; i1++) {
                const int64_t matrix = experts != nullptr ? row<int32_t>(experts, i2, 0)[i1] : i2 / (node->ne[2] / weights->ne[2]);
                GGML_ASSERT(matrix >= 0 && matrix < weights->ne[2]);
                // A token's experts may all have the same input.
                take(matrix, Token{row<float>(inputs, i1 % inputs->ne[1], i2, i3), row<float>(node, i1, i2, i3)});
            }
        }
    }
}

} // namespace kernel
