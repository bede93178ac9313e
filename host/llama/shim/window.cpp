#include "window.h"

#include "llama-kv-cache.h"
#include "llama-model.h"

#include <cstdlib>
#include <typeinfo>

namespace {

// 0 if the model has no such key, or if llama.cpp gives it a window of its own.
uint32_t window_of(const llama_model & model) {
    const auto found = model.gguf_kv.find("tapline.sliding_window");
    const bool is_ours = found != model.gguf_kv.end() && model.hparams.swa_type == LLAMA_SWA_TYPE_NONE;
    return is_ours ? std::strtoul(found->second.c_str(), nullptr, 10) : 0;
}

} // namespace

llama_model * window::read(llama_model * model) {
    if (model != nullptr && window_of(*model) > 0) {
        // The type of window stays none, because these graphs refuse any other. The cache takes its size from here.
        model->hparams.n_swa = window_of(*model);
    }
    return model;
}

llama_context * window::apply(llama_context * context) {
    llama_memory_i * memory = context != nullptr ? llama_get_memory(context) : nullptr;
    if (memory != nullptr && typeid(*memory) == typeid(llama_kv_cache) && window_of(*llama_get_model(context)) > 0) {
        const_cast<llama_swa_type &>(static_cast<llama_kv_cache *>(memory)->swa_type) = LLAMA_SWA_TYPE_STANDARD;
    }
    return context;
}
