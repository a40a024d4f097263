// From a product's sums to its output.

// Keeps NaN.
DEVICE f32 clamp(f32 x, f32 limit) { return x > limit ? limit : x < -limit ? -limit : x; }

OUTLINED f32 activate(Activation how, f32 x) {
    switch (how.kind) {
        case RELU:
            return x < 0 ? 0 : x;
        case GELU:
            return x * 0.5f * (1 + erff(x * 0.70710678f));
        case GELU_TANH:
            return x * 0.5f * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
        case TANH:
            return tanhf(x);
        case QUICK_GELU:
            return x / (1 + expf(-1.702f * x));
        case SILU:
            return x / (1 + expf(-x));
        case SIGMOID:
            return 1 / (1 + expf(-x));
        case SOFTCAP:
            return how.limit * tanhf(x / how.limit);
        case CLAMP:
            return clamp(x, how.limit);
        case CLAMPED_GATE:
            x = x > how.limit ? how.limit : x;
            return x / (1 + expf(-how.slope * x));
        default:
            return x;
    }
}

// Writes a warp's sums for one tile and GROUPS groups of a band's rows. In each group a lane has two
// rows of a low slot, and then of a high one. All reads come before any write, so that they wait
// for memory together.
template <u32 GROUPS>
DEVICE void finish(const Product& a, const Band& band, u32 tile, f32 (&sums)[GROUPS][4]) {
    const Packed& matrix = a.matrix;
    const u32 slot = tile * 16 + lane() / 4, width = matrix.outputs >> matrix.gated;
    const u32 column = matrix.gated ? tile * 8 + lane() / 4 : slot;
    if (column >= width) return;
    const bool has_high = !matrix.gated && column + 8 < width;
    const u32 channels[2] = {column, column + (matrix.gated ? width : has_high ? 8 : 0)};
    const u32 first_row = band.first_group * 8 + lane() % 4 * 2;
    auto row = [&](u32 g, u32 i) { return first_row + g * 8 + i % 2; };
    auto nearest_row = [&](u32 g, u32 i) { return least(row(g, i), band.end - 1); };
    auto exists = [&](u32 g, u32 i) { return row(g, i) < band.end && (i < 2 || has_high); };
    auto output = [&](u32 g, u32 i) -> f32& {
        return a.output[u64(row(g, i)) * width + column + i / 2 * 8];
    };
#define FOR_EACH                            \
    UNROLL for (u32 g = 0; g < GROUPS; ++g) \
        UNROLL for (u32 i = 0; i < 4; ++i)
    const f32* scales = matrix.scales + band.expert * matrix.tiles * 16;
    f32 residual[GROUPS][4];
    FOR_EACH residual[g][i] = a.add && exists(g, i) ? output(g, i) : 0;
    FOR_EACH {
        const f32 row_scale =
            IS_FLOAT16 && a.staged.scales ? a.staged.scales[nearest_row(g, i)] : 1;
        sums[g][i] = sums[g][i] * scales[slot + i / 2 * 8] * row_scale;
    }
    if (a.addend)
        FOR_EACH sums[g][i] += a.addend[u64(nearest_row(g, i)) * matrix.outputs + channels[i / 2]];
    if (a.bias) FOR_EACH sums[g][i] += a.bias[band.expert * matrix.outputs + channels[i / 2]];
    if (a.activation.kind != IDENTITY)
        FOR_EACH if (exists(g, i)) sums[g][i] = activate(a.activation, sums[g][i]);
    if (a.activation.kind == CLAMPED_GATE)
        FOR_EACH if (i >= 2) sums[g][i] = clamp(sums[g][i], a.activation.limit) + 1;
    if (matrix.gated) FOR_EACH if (i < 2) sums[g][i] *= sums[g][2 + i];
    // Only bfloat16 can be staged here. In float16 a row's scale depends on all of the row.
    if (BFLOAT && a.next.rows) {
        FOR_EACH {
            if (!exists(g, i)) continue;
            row_of(a.next, row(g, i))[column + i / 2 * 8] = to_element(sums[g][i]);
        }
    } else {
        FOR_EACH if (exists(g, i)) output(g, i) = sums[g][i] + residual[g][i];
    }
#undef FOR_EACH
}
