// Walks a msgpack batch of events. warmpod_indexer/kernel/twin.py says what comes out.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "words.h"

namespace warmpod {

// A range of one of the batch's lists of words.
struct Span {
    size_t begin, end;
    size_t size() const { return end - begin; }
};

struct Event {
    std::string rest;
    std::optional<Span> hashes, tokens;
    std::optional<u64> parent, after;
    size_t merged = 1;
};

struct Batch {
    std::string_view timestamp;
    std::vector<Event> events;
    std::vector<u64> hashes, tokens;
};

// Throws std::invalid_argument unless the payload is one whole msgpack array whose second element is an array.
Batch split_batch(std::string_view payload);

// How many whole msgpack values `bytes` starts with, up to `most`, and their length.
std::pair<size_t, size_t> whole_values(std::string_view bytes, size_t most);

}  // namespace warmpod
