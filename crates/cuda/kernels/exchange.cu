// The sums of tensor parallelism. Terms travel in packets: PACKET_COLUMNS columns of one row, and
// then their scale. Packet `p` is of row `p % rows`, so a run of packets is a slice of columns.
//
// In 16 bits a packet's columns are float16, divided by a power of two that brings the largest just
// under 2^15. So nothing overflows, and since no scale spans two rows, no batch changes a bit.

constexpr u32 THREADS = 128, EACH = PACKET_COLUMNS / 32;

// A warp has a packet, and its lanes take the columns in turn.
struct Columns {
    f32 value[EACH];
};

DEVICE u32 own_packet() { return blockIdx.x * (THREADS / 32) + warp(); }
DEVICE u32 packet_words(const Packets& packets) { return PACKET_COLUMNS / (2 - packets.is_wide); }

DEVICE u32* packet_at(const Packets& packets, u64 index) {
    return packets.first + index * (packet_words(packets) + 1);
}

// A packet as it travels, spread over a warp. In 16 bits, only half of `word` is used.
struct Packet {
    u32 word[EACH];
    f32 scale;
};

DEVICE Packet to_packet(const Columns& columns, bool is_wide) {
    Packet packet = {{}, 1};
    if (is_wide) {
        UNROLL for (u32 i = 0; i < EACH; ++i) packet.word[i] = bits_of(columns.value[i]);
        return packet;
    }
    // With a smaller exponent, the scale would not be a normal number.
    u32 exponent = 15;
    UNROLL for (u32 i = 0; i < EACH; ++i)
        exponent = Larger()(exponent, bits_of(columns.value[i]) >> 23 & 0xff);
    exponent = over_lanes<32>(exponent, Larger()) - 14;
    packet.scale = float_of(exponent << 23);
    const f32 inverse = float_of((254 - exponent) << 23);
    UNROLL for (u32 i = 0; i < EACH; ++i)
        packet.word[i / 2] |= to_float16(columns.value[i] * inverse) << i % 2 * 16;
    return packet;
}

DEVICE Columns to_columns(const Packet& packet, bool is_wide) {
    Columns columns;
    UNROLL for (u32 i = 0; i < EACH; ++i) {
        const f32 narrow = from_float16(packet.word[i / 2] >> i % 2 * 16 & 0xffff) * packet.scale;
        columns.value[i] = is_wide ? float_of(packet.word[i]) : narrow;
    }
    return columns;
}

DEVICE Packet read_packet(const Packets& packets, u64 index) {
    const u32* words = packet_at(packets, index);
    Packet packet = {{}, float_of(words[packet_words(packets)])};
    UNROLL for (u32 i = 0; i < EACH; ++i)
        if (i < EACH / 2 || packets.is_wide) packet.word[i] = words[32 * i + lane()];
    return packet;
}

DEVICE void write_packet(const Packets& packets, u64 index, const Packet& packet) {
    u32* words = packet_at(packets, index);
    UNROLL for (u32 i = 0; i < EACH; ++i)
        if (i < EACH / 2 || packets.is_wide) words[32 * i + lane()] = packet.word[i];
    if (lane() == 0) words[packet_words(packets)] = bits_of(packet.scale);
}

// Calls `use` with each of this lane's columns of a packet that lies within the rows.
template <class Use>
DEVICE void for_columns(const Dense& dense, u32 packet, Use use) {
    f32* row = dense.first + u64(packet % dense.rows) * dense.width;
    UNROLL for (u32 i = 0; i < EACH; ++i) {
        const u32 column = packet / dense.rows * PACKET_COLUMNS + 32 * i + lane();
        if (column < dense.width) use(i, row[column]);
    }
}

KERNEL(pack_term, PackTerm, THREADS) {
    if (own_packet() >= a.count) return;
    Columns columns = {};
    for_columns(a.term, own_packet(), [&](u32 i, f32& value) { columns.value[i] = value; });
    write_packet(a.packets, own_packet(), to_packet(columns, a.packets.is_wide));
}

// Terms are added in the order of their ranks, and the sum is rounded as a packet even if it does
// not travel. So it has the same bits whichever device makes it.
KERNEL(add_terms, AddTerms, THREADS) {
    const u32 index = own_packet();
    if (index >= a.count) return;
    const bool is_wide = a.packets.is_wide;
    Packet packet = read_packet(a.packets, index);
    if (a.terms > 1) {
        Columns sum = to_columns(packet, is_wide);
        for (u32 rank = 1; rank < a.terms; ++rank) {
            const Packet next = read_packet(a.packets, u64(rank) * a.stride + index);
            const Columns term = to_columns(next, is_wide);
            UNROLL for (u32 i = 0; i < EACH; ++i) sum.value[i] += term.value[i];
        }
        packet = to_packet(sum, is_wide);
    }
    if (a.sum.first) return write_packet(a.sum, index, packet);
    // All are read before any is written, so that no load waits for the store before it.
    Columns sum = to_columns(packet, is_wide);
    if (a.add) for_columns(a.stream, index, [&](u32 i, f32& value) { sum.value[i] += value; });
    for_columns(a.stream, index, [&](u32 i, f32& value) { value = sum.value[i]; });
}
