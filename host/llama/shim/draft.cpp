#include "shim.h"

#include "guard.h"
#include "llama-model.h"
#include "ngram-map.h"
#include "speculative.h"

#include <algorithm>

struct tl_drafter {
    common_speculative_ptr speculative;
    llama_context * helper;
    size_t width;
    int32_t vocab;
    common_batch batch;
    std::vector<llama_tokens> results;
    llama_tokens no_prompt;

    // The target may pad its vocabulary further than the helper does.
    llama_token known(llama_token token) const { return token < vocab ? token : 0; }
};

bool tl_draft_fits(const llama_model * target, const llama_model * helper, bool mtp) {
    return guarded(false, [&] {
        const llama_hparams & ours = target->hparams;
        const bool is_assistant = helper->arch == LLM_ARCH_GEMMA4_ASSISTANT;
        require(common_speculative_are_compatible(target, helper), "its vocabulary is not the model's");
        require(ours.n_pos_per_embd() == helper->hparams.n_pos_per_embd(), "it counts positions in another way");
        if (!mtp) {
            require(!is_assistant, "it is an MTP head; use `kind: mtp`");
            return true;
        }
        require(helper->hparams.n_layer_nextn > 0,
                target == helper ? "the model has no MTP head of its own; name one as `source`"
                                 : "it is no MTP head; for a whole model use `kind: model`");
        require(helper->hparams.n_embd_out() == ours.n_embd_out(), "it is made for a model of another width");
        require(is_assistant ? target->arch == LLM_ARCH_GEMMA4 : target->arch == helper->arch,
                "it is made for another architecture");
        // An assistant takes the caches of the last two layers without looking at them.
        const uint32_t layers = ours.n_layer();
        require(!is_assistant || (layers >= 2 && ours.is_swa(layers - 2) && !ours.is_swa(layers - 1)),
                "it needs a model that ends in a sliding layer and a full one");
        require(!is_assistant || llama_vocab_n_tokens(&helper->vocab) == llama_vocab_n_tokens(&target->vocab),
                "its vocabulary is not the model's");
        return true;
    });
}

tl_drafter * tl_drafter_new(llama_context * target, llama_context * helper, bool mtp, int32_t tokens) {
    return guarded<tl_drafter *>(nullptr, [&] {
        common_params_speculative params;
        params.types = {mtp ? COMMON_SPECULATIVE_TYPE_DRAFT_MTP : COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE};
        params.draft.ctx_tgt = target;
        params.draft.ctx_dft = helper;
        params.draft.n_max = tokens;
        params.draft.backend_sampling = false;
        const uint32_t sequences = llama_n_seq_max(target);
        common_speculative_ptr speculative(common_speculative_init(params, sequences));
        require(speculative != nullptr, "llama.cpp has no such kind of draft");
        return new tl_drafter{std::move(speculative),
                              helper,
                              size_t(llama_model_n_embd_inp(llama_get_model(target))),
                              llama_vocab_n_tokens(&llama_get_model(helper)->vocab),
                              common_batch(target),
                              std::vector<llama_tokens>(sequences),
                              {}};
    });
}

void tl_drafter_free(tl_drafter * drafter) {
    delete drafter;
}

bool tl_drafter_process(tl_drafter * drafter, llama_batch batch) {
    return caught(false, [&] {
        drafter->batch.clear();
        for (int32_t row = 0, rows = batch.n_tokens; row < rows; row++) {
            if (batch.token != nullptr) {
                drafter->batch.add(drafter->known(batch.token[row]), batch.pos[row], batch.seq_id[row][0], false);
                continue;
            }
            const llama_pos * first = batch.pos + row;
            const llama_pos position[] = {first[0], first[rows], first[2 * rows], first[3 * rows]};
            const llama_embd values = {batch.embd + row * drafter->width, 1, drafter->width};
            drafter->batch.add_embd(values, position, batch.seq_id[row][0], false);
        }
        require(common_speculative_process(drafter->speculative.get(), drafter->batch), "the draft cannot follow");
        return true;
    });
}

bool tl_drafter_draft(tl_drafter * drafter, const tl_draft_request * requests, size_t count) {
    return caught(false, [&] {
        for (const tl_draft_request * request = requests; request < requests + count; request++) {
            auto & params = common_speculative_get_draft_params(drafter->speculative.get(), request->sequence);
            params.drafting = true;
            params.n_max = request->most;
            params.pos0 = request->position;
            params.id_last = drafter->known(request->token);
            params.prompt = &drafter->no_prompt;
            params.result = &drafter->results[request->sequence];
            params.result->clear();
        }
        common_speculative_draft(drafter->speculative.get());
        // The helper sees these positions again when the target has decoded them.
        for (const tl_draft_request * request = requests; request < requests + count; request++) {
            llama_memory_seq_rm(llama_get_memory(drafter->helper), request->sequence, request->position, -1);
        }
        return true;
    });
}

const llama_token * tl_drafter_result(const tl_drafter * drafter, llama_seq_id sequence, size_t * count) {
    *count = drafter->results[sequence].size();
    return drafter->results[sequence].data();
}

void tl_drafter_accept(tl_drafter * drafter, llama_seq_id sequence, uint16_t accepted) {
    guarded(false, [&] { return common_speculative_accept(drafter->speculative.get(), sequence, accepted), true; });
}

size_t tl_ngram_draft(const llama_token * tokens, size_t count, uint16_t length, uint16_t most, llama_token * out) {
    return caught<size_t>(0, [&] {
        // It gives nothing rather than a draft that is shorter than the n-gram.
        const common_ngram_simple_config config = {length, std::max(length, most)};
        const llama_tokens draft = common_ngram_simple_draft(config, {tokens, tokens + count - 1}, tokens[count - 1]);
        return size_t(std::copy_n(draft.begin(), std::min<size_t>(draft.size(), most), out) - out);
    });
}
