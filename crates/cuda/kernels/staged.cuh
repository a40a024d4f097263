// The input of a matrix product, for weights of BITS bits, which are bfloat16 if BFLOAT is set.
//
// Staged rows lie in groups of eight. A group has 32 inputs of each of its rows, then the next 32,
// which is the order that a warp's lanes take them in.

#if BITS == 32
using Element = f32;
DEVICE Element to_element(f32 value) { return value; }
#else
using Element = u16;
DEVICE Element to_element(f32 value) { return narrow<BFLOAT>(value); }
#endif

constexpr bool IS_FLOAT16 = BITS != 32 && !BFLOAT;

struct StagedRow {
    Element* first;

    METHOD Element& operator[](u32 input) const {
        return (first + input % 32)[u64(input / 32) * 256];
    }
    // The eight inputs from a multiple of eight.
    METHOD const Words* words(u32 input) const { return reinterpret_cast<Words*>(&(*this)[input]); }
};

DEVICE StagedRow row_of(const Staged& staged, u32 row) {
    u8* group = staged.rows + u64(row / 8) * staged.blocks * 8 * 64 * sizeof(Element);
    return {reinterpret_cast<Element*>(group) + row % 8 * 32};
}
