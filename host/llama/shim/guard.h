// Keeps exceptions, and where possible failed asserts, from reaching Rust.
#pragma once

#include <stdexcept>
#include <string>

inline thread_local std::string last_error;
inline thread_local bool asserts_throw = false;

inline void require(bool holds, const char * problem) {
    if (!holds) {
        throw std::runtime_error(problem);
    }
}

template <typename Result, typename Call>
Result caught(Result failure, Call call) noexcept {
    try {
        return call();
    } catch (const std::exception & error) {
        last_error = error.what();
    } catch (...) {
        last_error = "unknown C++ exception";
    }
    return failure;
}

// Also turns a failed assert into an error. Not for calls that compute a graph: unwinding
// out of one would leave its worker threads waiting at a barrier.
template <typename Result, typename Call>
Result guarded(Result failure, Call call) noexcept {
    asserts_throw = true;
    const Result result = caught(failure, call);
    asserts_throw = false;
    return result;
}
