// Takes over ggml's flash attention, with whichever of the two kernels is faster for the pass.

#include "attention.h"

#ifdef TL_HAS_LANES

#include "ggml-impl.h"

#include <algorithm>
#include <vector>

namespace {

using namespace kernel;

// Plain attention over an f32 or f16 cache in the CPU's memory, with no ALiBi, cap on scores or sinks.
// Its mask is an input, and so can be read before the graph is computed.
bool is_supported(const ggml_tensor * node) {
    const ggml_tensor *keys = node->src[1], *values = node->src[2], *mask = node->src[3];
    const auto is_plain = [](const ggml_tensor * it, ggml_type type) {
        return it->type == type && it->nb[0] == ggml_type_size(type) && it->ne[0] % 8 == 0 && it->ne[3] == 1;
    };
    const ggml_type cached = keys->type == GGML_TYPE_F16 ? GGML_TYPE_F16 : GGML_TYPE_F32;
    return is_plain(node, GGML_TYPE_F32) && is_plain(node->src[0], GGML_TYPE_F32) &&
           is_plain(keys, cached) && is_plain(values, cached) &&
           keys->ne[2] == values->ne[2] && node->ne[1] % keys->ne[2] == 0 &&
           mask != nullptr && mask->op == GGML_OP_NONE && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 &&
           node->src[4] == nullptr && ggml_get_op_params_f32(node, 1) == 0 && ggml_get_op_params_f32(node, 2) == 0 &&
           is_on_host(node) && mask->data != nullptr;
}

// The blocked kernel is about four times as fast for each score, but computes one for every token of a band
// and every cell that any of them sees. This goes by a few evenly spread bands.
bool are_blocks_faster(const ggml_tensor * node) {
    const int64_t tokens = node->ne[2], cells = node->src[1]->ne[1];
    const int64_t bands = (tokens + BAND - 1) / BAND, sampled = std::min<int64_t>(bands, 4);
    int64_t needed = 0, computed = 0;
    thread_local std::vector<uint16_t> viewers;
    for (int64_t sample = 0; sample < sampled; sample++) {
        const int64_t first = (2 * sample + 1) * bands / (2 * sampled) * BAND;
        viewers.assign(cells, 0);
        for (int64_t token = first; token < std::min(first + BAND, tokens); token++) {
            const ggml_fp16_t * biases = row<ggml_fp16_t>(node->src[3], token, 0);
            std::transform(biases, biases + cells, viewers.begin(), viewers.begin(),
                           [](ggml_fp16_t bias, uint16_t count) { return count + (bias != HIDDEN); });
        }
        for (const uint16_t count : viewers) {
            needed += count;
            computed += count > 0 ? BAND : 0;
        }
    }
    return computed < 4 * needed;
}

} // namespace

ggml_custom_op_t tl_attention_kernel(const ggml_tensor * node) {
    return !is_supported(node) ? nullptr : are_blocks_faster(node) ? attend_in_blocks : attend_by_lists;
}

#else

ggml_custom_op_t tl_attention_kernel(const ggml_tensor *) {
    return nullptr;
}

#endif
