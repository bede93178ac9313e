// Matrix products of our own, beside a context's passes and on its backends.

#include "shim.h"

#include "ggml-cpp.h"
#include "guard.h"
#include "llama-adapter.h"
#include "llama-context.h"
#include "llama-model.h"

#include <algorithm>
#include <cstring>

namespace {

constexpr size_t MOST_TENSORS = 256;

// The same memory as an input, so that what it was computed from does not enter the graph.
ggml_tensor * as_input(ggml_context * context, const ggml_tensor * tensor) {
    ggml_tensor * input = ggml_new_tensor(context, tensor->type, GGML_MAX_DIMS, tensor->ne);
    std::copy_n(tensor->nb, GGML_MAX_DIMS, input->nb);
    input->buffer = tensor->view_src != nullptr ? tensor->view_src->buffer : tensor->buffer;
    input->data = tensor->data;
    input->extra = tensor->extra;
    return input;
}

} // namespace

const ggml_tensor * tl_model_tensor(const llama_model * model, const char * name) {
    // A tied head has the embeddings' name, and may be a second copy of them on another device.
    const bool is_head = model->output != nullptr && std::strcmp(model->output->name, name) == 0;
    return is_head ? model->output : model->get_tensor(name);
}

tl_low_rank tl_lora_factors(llama_adapter_lora * adapter, float scale, const ggml_tensor * weights) {
    const llama_adapter_lora_weight * found = adapter->get_weight(const_cast<ggml_tensor *>(weights));
    return found != nullptr ? tl_low_rank{found->a, found->b, found->get_scale(adapter->alpha, scale)} : tl_low_rank{};
}

ggml_backend_sched_t tl_scheduler_new(llama_context * context) {
    return guarded<ggml_backend_sched_t>(nullptr, [&] {
        std::vector<ggml_backend_t> & backends = context->backend_ptrs;
        return ggml_backend_sched_new(backends.data(), nullptr, int(backends.size()), MOST_TENSORS, false, false);
    });
}

bool tl_multiply(ggml_backend_sched_t scheduler, ggml_backend_sched_eval_callback on_node, void * user,
                 const ggml_tensor * weights, const tl_low_rank * adapters, size_t adapter_count,
                 const float * rows, int64_t count, int64_t heads, float * products) {
    return caught(false, [&] {
        require(6 * adapter_count + 3 <= MOST_TENSORS, "the matrix has too many adapters");
        const size_t bytes = MOST_TENSORS * ggml_tensor_overhead() + ggml_graph_overhead_custom(MOST_TENSORS, false);
        const ggml_context_ptr owner(ggml_init({bytes, nullptr, true}));
        ggml_context * context = owner.get();
        ggml_tensor * input = ggml_new_tensor_3d(context, GGML_TYPE_F32, weights->ne[0], count, heads);
        ggml_set_input(input);
        const auto times = [&](const ggml_tensor * matrix, ggml_tensor * operand) {
            return ggml_mul_mat(context, as_input(context, matrix), operand);
        };
        ggml_tensor * result = times(weights, input);
        for (const tl_low_rank * adapter = adapters; adapter < adapters + adapter_count; adapter++) {
            ggml_tensor * change = times(adapter->b, times(adapter->a, input));
            result = ggml_add(context, result, ggml_scale(context, change, adapter->scale));
        }
        ggml_set_output(result);
        ggml_cgraph * graph = ggml_new_graph_custom(context, MOST_TENSORS, false);
        ggml_build_forward_expand(graph, result);

        ggml_backend_sched_reset(scheduler);
        ggml_backend_sched_set_eval_callback(scheduler, on_node, user);
        require(ggml_backend_sched_alloc_graph(scheduler, graph), "there is no memory for a read-out's product");
        ggml_backend_tensor_set(input, rows, 0, ggml_nbytes(input));
        require(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS, "the device failed");
        ggml_backend_tensor_get(result, products, 0, ggml_nbytes(result));
        return true;
    });
}
