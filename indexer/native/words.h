// Unaligned 64-bit words, the form in which ids, hashes and keys pass to and from Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys and dumps are defined on little-endian words");

namespace warmpod {

using u8 = std::uint8_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

template <typename T>
T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

struct Words {
    const char* data = nullptr;
    size_t size = 0;

    u64 operator[](size_t index) const { return load<u64>(data + 8 * index); }
};

}  // namespace warmpod
