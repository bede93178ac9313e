// CPU kernels of our own, and how they take a node of ggml's graph over.
#pragma once

#include "ggml.h"

// Each gives its kernel, or null if it cannot compute the node or ggml is as good at it. The node is still ggml's.
// Each variant of the CPU backend has its own.
extern "C" ggml_custom_op_t tl_attention_kernel(const ggml_tensor * node);
extern "C" ggml_custom_op_t tl_product_kernel(const ggml_tensor * node, bool is_exact);
// With `is_plain`, it only replaces ggml's table, and by the C library's tanh.
extern "C" ggml_custom_op_t tl_gelu_kernel(const ggml_tensor * node, bool is_plain);

namespace kernel {

// How many parts of that size it takes to hold the whole.
inline int64_t parts(int64_t whole, int64_t part) {
    return (whole + part - 1) / part;
}

template <typename T> T * row(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3 = 0) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor->data) + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

// Whether the CPU holds the tensor, as it is laid out in a model's file.
bool is_on_host(const ggml_tensor * tensor);

// While a kernel computes a node: one of the parameters that ggml gave it.
float parameter(const ggml_tensor * node, int index);
// While a kernel computes a node: 0, 1, 2 and so on, each to one of its threads.
int32_t next_task(ggml_tensor * node);

} // namespace kernel
