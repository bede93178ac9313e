// A node that a kernel of ours computes is a custom operation to ggml. What it was before is kept in its parameters.

#include "kernel.h"
#include "product.h"
#include "shim.h"

#include "ggml-backend.h"
#include "ggml-impl.h"

#include <cstddef>
#include <cstring>

namespace {

struct Taken {
    ggml_custom_op_params custom;
    int32_t tasks;
    ggml_op op;
    float params[8];
};
static_assert(sizeof(Taken) <= GGML_MAX_OP_PARAMS);

// Its address tells our custom operations from others.
char mark;

Taken taken(const ggml_tensor * node) {
    Taken copy;
    std::memcpy(&copy, node->op_params, sizeof(copy));
    return copy;
}

bool is_ours(const ggml_tensor * node) {
    return node->op == GGML_OP_CUSTOM && taken(node).custom.userdata == &mark;
}

// Leaves the node as it is if there is no kernel.
void take(ggml_tensor * node, ggml_custom_op_t compute) {
    if (compute != nullptr) {
        Taken now = {{compute, GGML_N_TASKS_MAX, &mark}, 0, node->op, {}};
        std::memcpy(now.params, node->op_params, sizeof(now.params));
        std::memcpy(node->op_params, &now, sizeof(now));
        node->op = GGML_OP_CUSTOM;
    }
}

} // namespace

bool kernel::is_on_host(const ggml_tensor * tensor) {
    return tensor->buffer != nullptr && ggml_backend_buffer_is_host(tensor->buffer) && tensor->data != nullptr;
}

bool tl_can_take_products() {
    // A backend such as BLAS computes in the CPU's memory too, and aborts on a custom operation.
    static const bool has_rival = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_ACCEL) != nullptr;
    return !has_rival;
}

bool kernel::can_take_product(const ggml_tensor * node) {
    const ggml_tensor *weights = node->src[0], *tokens = node->src[1], *experts = node->src[2];
    const bool has_hint = ggml_get_op_params_i32(node, 1) != 0;
    const bool is_here = !ggml_is_empty(node) && is_on_host(node) && is_on_host(weights) && is_on_host(tokens);
    const bool are_matrices = ggml_is_contiguous(weights) && weights->ne[0] > 0 && weights->ne[3] == 1;
    const bool are_rows = tokens->type == GGML_TYPE_F32 && tokens->nb[0] == sizeof(float) && ggml_is_contiguous(node) &&
                          (experts == nullptr || (is_on_host(experts) && experts->nb[0] == sizeof(int32_t)));
    // As in a depthwise convolution, where a single row for each channel would leave all lanes but one empty.
    const bool is_narrow = weights->ne[1] == 1 && weights->ne[2] > 1;
    return tl_can_take_products() && !has_hint && !is_narrow && is_here && are_matrices && are_rows;
}

float kernel::parameter(const ggml_tensor * node, int index) {
    return ggml_get_op_params_f32(node, offsetof(Taken, params) / sizeof(float) + index);
}

int32_t kernel::next_task(ggml_tensor * node) {
    return __atomic_fetch_add(&node->op_params[offsetof(Taken, tasks) / sizeof(int32_t)], 1, __ATOMIC_RELAXED);
}

ggml_op tl_node_op(const ggml_tensor * node) {
    return is_ours(node) ? taken(node).op : node->op;
}

float tl_node_parameter(const ggml_tensor * node, int32_t index) {
    return is_ours(node) ? kernel::parameter(node, index) : ggml_get_op_params_f32(node, index);
}

void tl_choose_kernel(ggml_tensor * node, bool is_exact) {
    // A graph is reused for passes of one shape, whose masks differ.
    if (is_ours(node)) {
        const Taken was = taken(node);
        node->op = was.op;
        std::memset(node->op_params, 0, sizeof(node->op_params));
        std::memcpy(node->op_params, was.params, sizeof(was.params));
    }
    switch (node->op) {
        case GGML_OP_FLASH_ATTN_EXT: return take(node, tl_attention_kernel(node));
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID: {
            const ggml_custom_op_t own = tl_product_kernel(node, is_exact);
            return take(node, own == nullptr && is_exact ? kernel::plain_product(node) : own);
        }
        default: return take(node, tl_gelu_kernel(node, false));
    }
}

void tl_avoid_rounding(ggml_tensor * node) {
    const bool is_product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    take(node, is_product ? kernel::plain_product(node) : tl_gelu_kernel(node, true));
}
