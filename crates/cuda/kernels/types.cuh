// Names that the records use in both Rust and C++. NVRTC has no standard headers.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
template <class T>
using Ptr = T*;
template <class T, int N>
using Array = T[N];

// What one lane loads at once.
struct alignas(16) Words {
    u32 word[4];
};
