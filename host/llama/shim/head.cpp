// Passes that spend nothing on logits which nobody reads.
//
// llama_decode has one flag for a row, which both keeps it through the last layer and gives it logits: 1 MiB with a
// large vocabulary, on the device and again on the host. This does what llama_decode does for one micro-batch, but
// changes the graph before it is allocated. llama_encode sets as much aside for every token, although an encoder has
// no logits at all.

#include "shim.h"

#include "ggml-impl.h"
#include "guard.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-graph.h"
#include "llama-memory.h"
#include "llama-model.h"

#include <algorithm>
#include <vector>

namespace {

// Makes the nodes after the final norm take only `count` of its rows, or removes them if that is none.
// Returns the input that says which rows.
ggml_tensor * narrow_head(llm_graph_result & result, int64_t count) {
    ggml_cgraph * graph = result.get_gf();
    ggml_tensor **end = graph->nodes + graph->n_nodes, *states = ggml_graph_get_tensor(graph, "result_norm");
    ggml_tensor ** norm = std::find(graph->nodes, end, states);
    require(norm != end && end[-1] == result.get_logits(), "the model's graph does not end in a norm and a head");
    const std::vector<ggml_tensor *> head(norm + 1, end);
    graph->n_nodes -= head.size();
    if (count == 0) {
        return nullptr;
    }

    ggml_tensor * rows = ggml_new_tensor_1d(result.get_ctx(), GGML_TYPE_I32, count);
    ggml_set_input(rows);
    ggml_tensor * picked = ggml_get_rows(result.get_ctx(), states, rows);
    ggml_build_forward_expand(graph, picked);
    for (ggml_tensor * node : head) {
        require(ggml_is_matrix(node) && node->ne[1] == states->ne[1], "the model's head does not go row by row");
        std::replace(node->src, node->src + GGML_MAX_SRC, states, picked);
        node->ne[1] = count;
        node->nb[2] = node->nb[3] = node->nb[1] * count;
        ggml_graph_add_node(graph, node);
    }
    return rows;
}

// What llama_encode does, up to its outputs.
int32_t encode(llama_context * context, llama_batch batch) {
    const llama_batch_compat converted(context, batch);
    require(context->balloc->init(*converted.batch_ext, context->model.vocab, true), "the batch is not valid");
    require(uint32_t(batch.n_tokens) <= context->n_ubatch(), "the batch does not fit one pass");
    const llama_ubatch ubatch = context->balloc->split_simple(batch.n_tokens);
    context->sched_reserve();
    std::fill(context->output_ids.begin(), context->output_ids.end(), -1);
    context->n_outputs = batch.n_tokens;
    // The caller puts this back after each pass.
    context->set_causal_attn(false);
    ggml_status status = GGML_STATUS_SUCCESS;
    require(context->process_ubatch(ubatch, LLM_GRAPH_TYPE_ENCODER, nullptr, status) != nullptr, "the device failed");
    return 0;
}

} // namespace

int32_t tl_decode(llama_context * context, llama_batch batch) {
    return caught<int32_t>(TL_THREW, [&] {
        // A program can turn llama.cpp's own embeddings on through the raw context.
        if (context->memory == nullptr && !context->cparams.embeddings) {
            return encode(context, batch);
        }
        return llama_model_has_encoder(&context->model) ? llama_encode(context, batch) : llama_decode(context, batch);
    });
}

int32_t tl_decode_narrow(llama_context * context, llama_batch batch, const int32_t * rows, size_t count, float * logits) {
    return caught<int32_t>(TL_THREW, [&] {
        const llama_model & model = context->model;
        const llama_batch_compat converted(context, batch);
        require(context->balloc->init(*converted.batch_ext, model.vocab, false), "the batch is not valid");
        context->sched_reserve();
        context->memory_update(false);
        const llama_memory_context_ptr cells = context->memory->init_batch(*context->balloc, context->n_ubatch(), false);
        if (cells->get_status() == LLAMA_MEMORY_STATUS_FAILED_PREPARE) {
            return 1;
        }
        require(cells->get_status() == LLAMA_MEMORY_STATUS_SUCCESS, "the cache cannot take the batch");
        const llama_ubatch & ubatch = cells->get_ubatch();
        require(ubatch.n_tokens == uint32_t(batch.n_tokens) && cells->apply(), "the cache cannot take the batch whole");

        // llama.cpp must neither reuse the changed graph, nor offer an earlier pass's logits as this one's.
        context->gf_res_prev_active = nullptr;
        std::fill(context->output_ids.begin(), context->output_ids.end(), -1);
        context->n_outputs = context->balloc->get_n_outputs();
        llm_graph_result * result = context->get_gf_res_prev();
        const llm_graph_params params = context->graph_params(result, ubatch, cells.get(), LLM_GRAPH_TYPE_DEFAULT);
        context->n_outputs = 0;

        const ggml_backend_sched_t scheduler = context->get_sched();
        result->reset();
        ggml_backend_sched_reset(scheduler);
        ggml_backend_sched_set_eval_callback(scheduler, context->cparams.cb_eval, context->cparams.cb_eval_user_data);
        ggml_cgraph * graph = model.build_graph(params);
        ggml_tensor * picks = narrow_head(*result, count);
        require(ggml_backend_sched_alloc_graph(scheduler, graph), "there is no memory for the pass");
        result->set_inputs(&ubatch);
        if (count > 0) {
            require(result->get_logits()->ne[0] == model.vocab.n_tokens(), "the model's head is not as wide as its vocabulary");
            ggml_backend_tensor_set(picks, rows, 0, ggml_nbytes(picks));
        }
        require(context->graph_compute(graph, ubatch.n_tokens > 1) == GGML_STATUS_SUCCESS, "the device failed");
        if (count > 0) {
            ggml_backend_sched_synchronize(scheduler);
            ggml_backend_tensor_get(result->get_logits(), logits, 0, ggml_nbytes(result->get_logits()));
        }
        return 0;
    });
}
