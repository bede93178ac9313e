// Writing a context's cache to an open file, and reading it into another context.

#include "shim.h"

#include "ggml-backend.h"
#include "guard.h"
#include "llama-io.h"
#include "llama-memory.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <vector>

namespace {

using File = std::unique_ptr<FILE, int (*)(FILE *)>;

// The most that is copied from or to a device at once.
constexpr size_t CHUNK = 4 << 20;

File from_start(int descriptor, const char * mode) {
    File file(fdopen(dup(descriptor), mode), std::fclose);
    require(file != nullptr && std::fseek(file.get(), 0, SEEK_SET) == 0, "the temporary file cannot be opened");
    return file;
}

// llama.cpp asks for a transposed cache a few values at a time, which would be millions of waits for a GPU.
// So this fetches a chunk, and serves the requests from there.
struct Writer : llama_io_write_i {
    File file;
    size_t written = 0;
    const ggml_tensor * fetched = nullptr;
    size_t start = 0;
    std::vector<uint8_t> chunk;

    explicit Writer(int descriptor) : file(from_start(descriptor, "wb")) {}

    void write(const void * bytes, size_t size) override {
        require(std::fwrite(bytes, 1, size, file.get()) == size, "the temporary file cannot be written");
        written += size;
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        for (const size_t end = offset + size; offset < end;) {
            if (tensor != fetched || offset < start || offset >= start + chunk.size()) {
                require(end <= ggml_nbytes(tensor), "a cell is outside the cache");
                chunk.resize(std::min(CHUNK, ggml_nbytes(tensor) - offset));
                ggml_backend_tensor_get(tensor, chunk.data(), offset, chunk.size());
                fetched = tensor;
                start = offset;
            }
            const size_t count = std::min(end, start + chunk.size()) - offset;
            write(chunk.data() + (offset - start), count);
            offset += count;
        }
    }

    size_t n_bytes() override { return written; }
};

// Restored cells lie side by side, so the requests are few.
struct Reader : llama_io_read_i {
    File file;
    size_t taken = 0;
    std::vector<uint8_t> chunk;

    explicit Reader(int descriptor) : file(from_start(descriptor, "rb")) {}

    void read(void * bytes, size_t size) override {
        require(std::fread(bytes, 1, size, file.get()) == size, "the temporary file cannot be read");
        taken += size;
    }

    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        for (const size_t end = offset + size; offset < end; offset += chunk.size()) {
            chunk.resize(std::min(CHUNK, end - offset));
            read(chunk.data(), chunk.size());
            ggml_backend_tensor_set(tensor, chunk.data(), offset, chunk.size());
        }
    }

    size_t n_bytes() override { return taken; }
};

} // namespace

bool tl_context_save(llama_context * context, int descriptor) {
    return guarded(false, [&] {
        llama_synchronize(context);
        Writer writer(descriptor);
        if (llama_memory_i * memory = llama_get_memory(context)) {
            memory->state_write(writer);
        }
        require(std::fflush(writer.file.get()) == 0, "the temporary file cannot be written");
        return true;
    });
}

bool tl_context_restore(llama_context * context, int descriptor) {
    return guarded(false, [&] {
        Reader reader(descriptor);
        if (llama_memory_i * memory = llama_get_memory(context)) {
            memory->state_read(reader);
        }
        return true;
    });
}
