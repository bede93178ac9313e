# Sets TL_INTERFACE to a hash of the headers that tapline and a GPU backend must agree on.
# A backend that was built from other ones would misread tensors, so tapline does not load it.
set(hashes "")
foreach(header include/ggml.h include/ggml-backend.h src/ggml-backend-impl.h src/ggml-impl.h src/ggml-common.h)
    file(SHA256 ${GGML_SOURCE}/${header} hash)
    string(APPEND hashes ${hash})
endforeach()
file(SHA256 ${CMAKE_CURRENT_LIST_DIR}/module.h hash)
string(SHA256 TL_INTERFACE "${hashes}${hash}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/module.h)
