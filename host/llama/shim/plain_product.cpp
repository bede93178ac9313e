// The product of quantised weights with tokens in f32, from ggml's dequantising and dot product alone.
//
// It serves the exact precision where our own kernels are off or missing. It shares no arithmetic with them, so it can check them.

#include "product.h"

#include "ggml-cpu.h"

#include <algorithm>
#include <vector>

namespace {

using namespace kernel;

// The rows that are dequantised together.
constexpr int64_t ROWS = 16;

void compute(ggml_tensor * node, int thread, int threads, void *) {
    const ggml_tensor * weights = node->src[0];
    const int64_t width = weights->ne[0], height = weights->ne[1];
    const ggml_vec_dot_t dot = ggml_get_type_traits_cpu(GGML_TYPE_F32)->vec_dot;
    std::vector<std::vector<Token>> tokens(weights->ne[2]);
    for_each_token(node, [&](int64_t matrix, Token token) { tokens[matrix].push_back(token); });
    std::vector<float> values(ROWS * width);
    for (int64_t matrix = 0; matrix < weights->ne[2]; matrix++) {
        for (int64_t top = thread * ROWS; top < height && !tokens[matrix].empty(); top += threads * ROWS) {
            const int64_t rows = std::min(ROWS, height - top);
            ggml_get_type_traits(weights->type)->to_float(row<char>(weights, top, matrix), values.data(), rows * width);
            for (const Token & token : tokens[matrix]) {
                for (int64_t at = 0; at < rows; at++) {
                    dot(width, token.output + top + at, 0, &values[at * width], 0, token.input, 0, 1);
                }
            }
        }
    }
}

} // namespace

ggml_custom_op_t kernel::plain_product(const ggml_tensor * node) {
    return can_take_product(node) && can_dequantise(node->src[0]->type) ? compute : nullptr;
}
