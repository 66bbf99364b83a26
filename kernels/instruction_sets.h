// The instruction sets that the library was built for, and which of them this processor has.
#pragma once

#include "chunk.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace assay {

struct InstructionSet {
    const char *name;
    const Kernels *kernels;
    bool (*is_usable)();
};

extern const Kernels plain, avx2, avx512_vnni, arm_dotprod;

#if defined(__x86_64__)

// `registers` are those that the operating system must save.
inline bool has(unsigned in_ebx, unsigned in_ecx, unsigned registers) {
    constexpr unsigned kBasic = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned a = 0, b = 0, c = 0, d = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & kBasic) != kBasic) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & registers) != registers || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
    return (b & in_ebx) == in_ebx && (c & in_ecx) == in_ecx;
}

inline bool has_avx2() { return has(bit_AVX2, 0, 0x06); }

inline bool has_avx512_vnni() {
    constexpr unsigned kParts = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    return has(bit_AVX2 | kParts, bit_AVX512VNNI, 0xE6);
}

#elif defined(__aarch64__) && defined(__linux__)
inline bool has_arm_dotprod() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__aarch64__)
inline bool has_arm_dotprod() { return true; } // as every Mac has
#endif

// The fastest first.
inline constexpr InstructionSet kInstructionSets[] = {
#if defined(__x86_64__)
    {"avx512-vnni", &avx512_vnni, has_avx512_vnni},
    {"avx2", &avx2, has_avx2},
#elif defined(__aarch64__)
    {"arm-dotprod", &arm_dotprod, has_arm_dotprod},
#endif
    {"plain", &plain, [] { return true; }},
};

// The one of that name, or for an empty name the fastest. Null if this processor lacks it.
inline const InstructionSet *instruction_set(const char *name) {
    for (const InstructionSet &set : kInstructionSets)
        if ((!*name || __builtin_strcmp(name, set.name) == 0) && set.is_usable()) return &set;
    return nullptr;
}

} // namespace assay
