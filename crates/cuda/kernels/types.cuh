// Names that the records use in both Rust and C++. NVRTC has no standard headers.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;

// What one lane loads at once. The most is 16 bytes.
template <u32 N>
struct alignas(4 * N) Vector {
    u32 word[N];
};
using Words = Vector<4>;
