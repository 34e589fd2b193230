// Searches a Python string in the form in which Python holds it: units of 1, 2 or 4 bytes.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "words.h"

namespace warmpod {

class Marks {
  public:
    void add(std::u32string mark) {
        starts_[u8(mark.at(0))] = true;
        marks_.push_back(std::move(mark));
    }

    // Where the first of them starts at or after `at`, or else `size`.
    template <typename Unit>
    size_t find(const Unit* text, size_t size, size_t at) const {
        for (; at < size; ++at) {
            if (!starts_[u8(text[at])]) continue;
            for (const std::u32string& mark : marks_)
                if (mark.size() <= size - at && std::equal(mark.begin(), mark.end(), text + at)) return at;
        }
        return size;
    }

  private:
    std::array<bool, 256> starts_{};  // By the low byte of a mark's first character.
    std::vector<std::u32string> marks_;
};

}  // namespace warmpod
