// A sliding window on every layer, as Mistral and Phi-3 have it. llama.cpp's graphs for them attend to all tokens, so an
// imported GGUF names the window in a key of our own. Both functions return their argument, which may be null.
#pragma once

#include "llama.h"

namespace window {

// Makes a model that has the key report its window.
llama_model * read(llama_model * model);

// Makes the cache of such a model's context mask the tokens that are beyond the window.
llama_context * apply(llama_context * context);

} // namespace window
