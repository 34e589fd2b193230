// XXH64, from its specification, for inputs that are whole 64-bit words.
#pragma once

#include "words.h"

namespace warmpod {

inline u64 xxh64(Words input, u64 seed) {
    constexpr u64 P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9;
    constexpr u64 P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;
    const auto rotate = [](u64 value, int bits) { return value << bits | value >> (64 - bits); };
    const auto round = [&](u64 accumulator, u64 word) { return rotate(accumulator + word * P2, 31) * P1; };

    size_t at = 0;
    u64 hash = seed + P5;
    if (input.size >= 4) {
        u64 a = seed + P1 + P2, b = seed + P2, c = seed, d = seed - P1;
        for (; at + 4 <= input.size; at += 4) {
            a = round(a, input[at]);
            b = round(b, input[at + 1]);
            c = round(c, input[at + 2]);
            d = round(d, input[at + 3]);
        }
        const auto merge = [&](u64 sum, u64 lane) { return (sum ^ round(0, lane)) * P1 + P4; };
        hash = merge(merge(merge(merge(rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18), a), b), c), d);
    }
    hash += 8 * input.size;
    for (; at < input.size; ++at) hash = rotate(hash ^ round(0, input[at]), 27) * P1 + P4;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
}

}  // namespace warmpod
