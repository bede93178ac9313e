// Room for a kernel's work.
#pragma once

#include <cstddef>
#include <vector>

namespace kernel {

// Each thread has its own, which lasts until that thread asks again with the same type and `Owner`.
template <typename T, typename Owner = void> T * scratch(size_t count) {
    thread_local std::vector<T> room;
    if (room.size() < count) {
        room.resize(count);
    }
    return room.data();
}

} // namespace kernel
