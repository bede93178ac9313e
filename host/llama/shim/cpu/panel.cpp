// The panels that cannot be read where they are.

#include "panel.h"

#ifdef TL_HAS_LANES

kernel::Panel kernel::filled_up(Panel panel, int rows, int height) {
    struct alignas(64) Row {
        float values[SPAN + 16];
    };
    Row * copy = scratch<Row>(height);
    const bool is_rare = panel.coding == nullptr && ggml_is_quantized(panel.type);
    const size_t bytes = ggml_row_size(panel.type, panel.depth);
    for (int row = 0; row < height; row++) {
        // No type is larger than f32.
        std::fill_n(copy[row].values, GGML_PAD(panel.depth, STEP), 0.0f);
    }
    for (int row = 0; row < rows; row++) {
        if (is_rare) {
            ggml_get_type_traits(panel.type)->to_float(panel.rows + row * panel.pitch, copy[row].values, panel.depth);
        } else {
            std::memcpy(copy[row].values, panel.rows + row * panel.pitch, bytes);
        }
    }
    panel.rows = reinterpret_cast<const char *>(copy);
    panel.type = is_rare ? GGML_TYPE_F32 : panel.type;
    panel.pitch = sizeof(Row);
    panel.depth = GGML_PAD(panel.depth, STEP);
    return panel;
}

#endif
