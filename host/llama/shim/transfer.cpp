// ggml's scheduler waits for the device after each node that the evaluation callback wants. This skips that wait, so that
// a copy of the node can be queued behind it and the device never runs dry.

#include "shim.h"

#include "ggml-backend-impl.h"
#include "llama-context.h"

#include <cstring>

namespace {

// The backend whose next wait is skipped, and its own function for waiting.
thread_local ggml_backend_t skipping = nullptr;
thread_local void (*own_wait)(ggml_backend_t) = nullptr;

} // namespace

ggml_backend_t tl_skip_wait(const llama_context * context, ggml_tensor * node) {
    // A view can lie in the split of another backend than its own.
    const ggml_backend_t backend =
        node->view_src == nullptr ? ggml_backend_sched_get_tensor_backend(context->get_sched(), node) : nullptr;
    if (backend == nullptr || node->buffer == nullptr || node->buffer->buft != ggml_backend_get_default_buffer_type(backend)) {
        return nullptr;
    }
    // CUDA's stream runs a copy before all that is queued later. Vulkan sets no barrier after one, so a later node could
    // overwrite the rows first. Metal reports a failure only of the work that was queued last.
    if (std::strcmp(ggml_backend_reg_name(ggml_backend_dev_backend_reg(backend->device)), "CUDA") != 0) {
        return nullptr;
    }
    tl_restore_wait();
    skipping = backend;
    own_wait = backend->iface.synchronize;
    backend->iface.synchronize = [](ggml_backend_t) { tl_restore_wait(); };
    return backend;
}

void tl_restore_wait(void) {
    if (skipping != nullptr) {
        skipping->iface.synchronize = own_wait;
        skipping = nullptr;
    }
}
