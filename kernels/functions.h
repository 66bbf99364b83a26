// Functions of vectors, written once over the primitives.
#pragma once

#include "vectors.h"

namespace assay {
namespace {

constexpr float kLog2E = 1.44269504F;
constexpr float kInfinity = __builtin_inff();
// A small number that is added to this is rounded, and its integer is then in the low bits.
constexpr float kRounder = 0x1.8p23F;

ASSAY_INLINE Floats all(float x) { return x - Floats{}; }
ASSAY_INLINE Floats floats(const float *from) { return load<Floats>(from); }

// With zeros from lane `count` on.
ASSAY_INLINE Floats first(const float *from, Size count) {
    constexpr Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if (count >= kLanes) return floats(from);
    return as<Floats>(load<Ints>(from) & (lanes < static_cast<int32_t>(count)));
}

ASSAY_INLINE void store_first(float *to, Floats x, Size count) {
    if (count >= kLanes) return store(to, x);
    for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

template <class Vector> ASSAY_INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

template <class Vector, class Join> ASSAY_INLINE auto across(Vector x, Join join) {
    const auto eight = join(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7),
                            __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15));
    auto four = join(__builtin_shufflevector(eight, eight, 0, 1, 2, 3),
                     __builtin_shufflevector(eight, eight, 4, 5, 6, 7));
    four = join(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
    return join(four, __builtin_shufflevector(four, four, 1, 0, 3, 2))[0];
}

template <class Vector> ASSAY_INLINE auto total(Vector x) {
    return across(x, [](auto a, auto b) { return a + b; });
}

template <class Vector> ASSAY_INLINE auto largest(Vector x) {
    return across(x, [](auto a, auto b) { return larger(a, b); });
}

// For x up to 127. Its relative error is under 4e-6, and it is exactly 0 from -127 down.
ASSAY_INLINE Floats exp2(Floats x) {
    x = larger(all(-127), x);
    const Floats shifted = x + (kRounder + 127);
    const Floats rest = x - (shifted - (kRounder + 127));
    constexpr float kTaylor[] = {9.61812911e-3F, 5.55041087e-2F, 0.240226507F, 0.693147181F, 1};
    Floats sum = all(1.33335581e-3F);
    ASSAY_UNROLL
    for (const float term : kTaylor) sum = fma(sum, rest, all(term));
    return sum * as<Floats>(as<Words>(shifted) << 23);
}

ASSAY_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp2(larger(all(-87), x) * -kLog2E)); }
ASSAY_INLINE Floats tanh(Floats x) { return 2 * sigmoid(2 * x) - 1; }
ASSAY_INLINE Floats silu(Floats x) { return x * sigmoid(x); }

ASSAY_INLINE Floats gelu_tanh(Floats x) {
    constexpr float kTwiceRoot = 1.59576912F; // 2 * sqrt(2 / pi)
    return x * sigmoid(kTwiceRoot * (x + 0.044715F * x * x * x));
}

// Calls `use` with `count` as a constant, so that each size of tile gets its own loop.
template <int N> struct Constant {
    static constexpr int value = N;
};

template <int Most, class Use> ASSAY_INLINE void with_constant(Size count, Use use) {
    if constexpr (Most > 1)
        if (count < Most) return with_constant<Most - 1>(count, use);
    use(Constant<Most>{});
}

// Into the second-level cache, which takes more requests at once. The address need not be valid.
ASSAY_INLINE void prefetch(const void *base, Size offset) {
    __builtin_prefetch(reinterpret_cast<void *>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

} // namespace
} // namespace assay
