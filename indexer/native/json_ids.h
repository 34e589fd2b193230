// Reads token ids out of JSON text.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "words.h"

namespace warmpod {

size_t skip_space(std::string_view text, size_t at);

// Reads the list of unsigned integers that starts at `at`, and tells where it ends. Nothing for any other text.
std::optional<size_t> read_id_list(std::string_view text, size_t at, std::vector<u64>& ids);

// Where the value of the first top-level `field` starts.
std::optional<size_t> find_field(std::string_view text, std::string_view field);

}  // namespace warmpod
