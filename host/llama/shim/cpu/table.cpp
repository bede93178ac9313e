// The functions of one variant, in the order of functions.inc. Only their addresses matter here.

extern "C" {

#define TL_FUNCTION(name) void name();
#include "functions.inc"
#undef TL_FUNCTION

#define TL_FUNCTION(name) name,
extern void (*const tl_table[])() = {
#include "functions.inc"
};
}
