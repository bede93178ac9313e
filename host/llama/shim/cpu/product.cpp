// Takes over ggml's products of weights with tokens, those of experts too, and shares them out among the threads.
//
// ggml rounds the tokens to the weights' type first, which is 8 bits for quantised weights, and sums in an order that
// depends on the size of the batch. With the exact precision, these kernels do neither.

#include "product.h"
#include "panel.h"

#ifdef TL_HAS_LANES

#include <cmath>
#include <utility>

namespace {

using namespace kernel;

// With more tokens in a task, one span of them would not stay in the second cache.
constexpr int64_t MOST_TOKENS = 264;
// Tasks are cut at its multiples, which fill every kind of tile.
constexpr int64_t WHOLE_TILES = 12;

// Every thread makes the same list, which costs less than waiting for one to make it.
const std::vector<Task> & list_blocks(const ggml_tensor * node, int64_t most_tokens) {
    thread_local std::vector<Token> tokens;
    thread_local std::vector<int64_t> places;
    thread_local std::vector<Task> blocks;
    const ggml_tensor * weights = node->src[0];
    tokens.resize(ggml_nrows(node));
    places.assign(weights->ne[2], 0);
    blocks.clear();
    for_each_token(node, [](int64_t matrix, Token) { places[matrix]++; });
    for (int64_t matrix = 0, first = 0; matrix < weights->ne[2]; matrix++) {
        const int64_t count = std::exchange(places[matrix], first), end = first + count;
        const int64_t size = WHOLE_TILES * parts(count, WHOLE_TILES * std::max<int64_t>(1, parts(count, most_tokens)));
        for (; first < end; first = std::min(first + size, end)) {
            blocks.push_back({row<char>(weights, 0, matrix), weights->type, ptrdiff_t(weights->nb[1]), weights->ne[0], 0,
                              weights->ne[1], &tokens[first], int(std::min(size, end - first))});
        }
    }
    for_each_token(node, [](int64_t matrix, Token token) { tokens[places[matrix]++] = token; });
    return blocks;
}

template <auto & MULTIPLY> void compute(ggml_tensor * node, int, int threads, void *) {
    // Several tasks for each thread, so that one which is held up is made up for by the others.
    const int64_t wanted = threads == 1 ? 1 : 4 * threads, height = node->ne[0];
    // A task copies its tokens and unpacks its rows, so neither should be much fewer than the other.
    const int64_t side = std::sqrt(double(ggml_nelements(node)) / wanted);
    const std::vector<Task> & blocks = list_blocks(node, std::clamp(side, 4 * WHOLE_TILES, MOST_TOKENS));
    const int64_t panels = parts(height, MOST_ROWS), bands = std::min(panels, parts(wanted, blocks.size()));

    for (int64_t number; (number = next_task(node)) < bands * int64_t(blocks.size());) {
        Task task = blocks[number / bands];
        task.top = number % bands * panels / bands * MOST_ROWS;
        task.bottom = std::min((number % bands + 1) * panels / bands * MOST_ROWS, height);
        MULTIPLY(task);
    }
}

} // namespace

ggml_custom_op_t tl_product_kernel(const ggml_tensor * node, bool is_exact) {
    if (!can_take_product(node)) {
        return nullptr;
    }
    const ggml_type type = node->src[0]->type;
    // For one token, nothing is gained by rounding.
    const bool is_batch = (node->src[2] != nullptr ? node->ne[2] : ggml_nrows(node)) > 1;
    if (type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16) {
        return !is_exact && is_batch && multiply_bf16 != nullptr ? compute<multiply_bf16> : compute<multiply_floats>;
    }
    if (is_exact) {
        return can_dequantise(type) && SPAN % ggml_blck_size(type) == 0 ? compute<multiply_floats> : nullptr;
    }
    return is_batch && multiply_integers != nullptr && coding_of(type) != nullptr ? compute<multiply_integers> : nullptr;
}

#else

ggml_custom_op_t tl_product_kernel(const ggml_tensor *, bool) {
    return nullptr;
}

#endif
