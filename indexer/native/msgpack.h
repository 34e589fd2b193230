// Reads msgpack from untrusted bytes. Every read is checked, and nothing recurses.
#pragma once

#include <optional>
#include <stdexcept>
#include <string_view>

#include "words.h"

namespace warmpod {

// A method that returns an optional consumes the next value, or its header, only if that has the wanted type.
class Reader {
  public:
    explicit Reader(std::string_view bytes) : at(bytes.data()), end_(bytes.data() + bytes.size()) {}

    const char* at;

    size_t left() const { return end_ - at; }

    std::optional<u64> array() { return length(0x90, 0xF0, 0xDC, 2); }
    std::optional<u64> map() { return length(0x80, 0xF0, 0xDE, 2); }

    std::optional<std::string_view> string() {
        const auto size = length(0xA0, 0xE0, 0xD9, 1);
        return size ? std::optional(take(*size)) : std::nullopt;
    }

    std::optional<std::string_view> binary() {
        const u8 tag = peek();
        if (tag < 0xC4 || tag > 0xC6) return std::nullopt;
        return take(number(1 << (tag - 0xC4)));
    }

    // Negative numbers come as their two's complement.
    std::optional<u64> integer() {
        const u8 tag = peek();
        if (tag < 0x80 || tag >= 0xE0) return ++at, u64(std::int64_t{std::int8_t(tag)});
        if (tag < 0xCC || tag > 0xD3) return std::nullopt;
        const int bytes = 1 << (tag & 3), spare_bits = 64 - 8 * bytes;
        const u64 value = number(bytes);
        return tag < 0xD0 ? value : u64(std::int64_t(value << spare_bits) >> spare_bits);
    }

    // Reads up to `count` unsigned integers, and tells how many. It may stop short of the last few.
    size_t unsigned_integers(u64* out, size_t count) {
        const char* next = at;
        size_t done = 0;
        // The widths of token ids follow no pattern, so they are worked out without a branch.
        for (; done < count && end_ - next >= 9; ++done) {
            const u8 tag = *next;
            const unsigned wide = tag >> 7, bytes = wide << (tag & 3);
            if (wide & ((tag & 0xFC) != 0xCC)) break;
            out[done] = __builtin_bswap64(load<u64>(next + wide)) >> (64 - 8 * (bytes | (wide ^ 1)));
            next += 1 + bytes;
        }
        at = next;
        return done;
    }

    void skip(u64 values = 1) {
        for (; values; --values) {
            const u8 tag = peek();
            if (tag == 0xC0 || tag == 0xC2 || tag == 0xC3) ++at;
            else if (string() || integer() || binary()) continue;
            else if (const auto items = array()) values += *items;
            else if (const auto pairs = map()) values += 2 * *pairs;
            else if (tag == 0xCA || tag == 0xCB) take(tag == 0xCA ? 5 : 9);
            else if (tag >= 0xD4 && tag <= 0xD8) take(2 + (1 << (tag - 0xD4)));
            else if (tag >= 0xC7 && tag <= 0xC9) take(1 + number(1 << (tag - 0xC7)));
            else throw std::invalid_argument("the batch is not msgpack");
        }
    }

  private:
    const char* end_;

    void need(u64 bytes) const {
        if (bytes > left()) throw std::invalid_argument("the batch is cut short");
    }

    u8 peek() const { return need(1), *at; }

    std::string_view take(u64 bytes) {
        need(bytes);
        at += bytes;
        return {at - bytes, size_t(bytes)};
    }

    // A tag and the big-endian number after it.
    u64 number(int bytes) {
        u64 value = 0;
        for (const char byte : take(1 + bytes).substr(1)) value = value << 8 | u8(byte);
        return value;
    }

    // A length is either part of its tag or follows one of a row of tags, whose widths double up to 4 bytes.
    std::optional<u64> length(u8 short_tag, u8 mask, u8 long_tag, int bytes) {
        const u8 tag = peek();
        if ((tag & mask) == short_tag) return ++at, tag & ~mask;
        for (; bytes <= 4; bytes *= 2, ++long_tag) {
            if (tag != long_tag) continue;
            const u64 count = number(bytes);
            need(count);  // Each element takes a byte at least, so a false length cannot make anyone allocate.
            return count;
        }
        return std::nullopt;
    }
};

}  // namespace warmpod
