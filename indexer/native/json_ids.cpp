#include "json_ids.h"

namespace warmpod {
namespace {

constexpr u64 EACH_BYTE = 0x0101010101010101;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

bool has(std::string_view text, size_t at, char byte) { return at < text.size() && text[at] == byte; }

// The top bit of each byte of `word` that equals `byte`.
u64 bytes_equal(u64 word, char byte) {
    word ^= EACH_BYTE * byte;
    return ~(((word & EACH_BYTE * 0x7F) + EACH_BYTE * 0x7F) | word) & EACH_BYTE * 0x80;
}

// A bit for each comma among 64 bytes.
u64 find_commas(const char* text) {
    u64 commas = 0;
    for (int word = 0; word < 8; ++word)
        commas |= ((bytes_equal(load<u64>(text + 8 * word), ',') >> 7) * 0x0102040810204080 >> 56) << 8 * word;
    return commas;
}

// The quick way through ids of up to 8 digits that are each followed by a comma, with a space before or none.
// Commas are found first, so that no id waits for the one before. Tells where the first other element starts.
size_t read_short_ids(std::string_view text, size_t at, std::vector<u64>& ids) {
    u64 found[64];
    for (size_t window = at; window + 72 <= text.size(); window += 64) {
        size_t count = 0;
        u64 commas = find_commas(text.data() + window);
        if (!commas) break;
        for (; commas; commas &= commas - 1) {
            const size_t comma = window + __builtin_ctzll(commas), start = at + (text[at] == ' ');
            const size_t digits = comma - start;
            if (digits - 1 >= 8) break;
            u64 value = (load<u64>(text.data() + start) ^ EACH_BYTE * '0') << (64 - 8 * digits);
            if (((value + EACH_BYTE * 0x76) | value) & EACH_BYTE * 0x80) break;
            if ((text[start] == '0') & (digits > 1)) break;
            value = (value * 10 + (value >> 8)) & 0x00FF00FF00FF00FF;
            value = (value * 100 + (value >> 16)) & 0x0000FFFF0000FFFF;
            found[count++] = (value * 10000 + (value >> 32)) & 0xFFFFFFFF;
            at = comma + 1;
        }
        ids.insert(ids.end(), found, found + count);
        if (commas) break;
    }
    return at;
}

std::optional<u64> read_id(std::string_view text, size_t& at) {
    const size_t start = at;
    u64 id = 0;
    for (; at < text.size() && is_digit(text[at]); ++at)
        if (__builtin_mul_overflow(id, 10, &id) || __builtin_add_overflow(id, text[at] - '0', &id)) return std::nullopt;
    if (at == start || (text[start] == '0' && at > start + 1)) return std::nullopt;
    return id;
}

// Where the string that opens at `at` closes, or the text's end.
size_t end_of_string(std::string_view text, size_t at) {
    while ((at = text.find('"', at + 1)) != text.npos) {
        size_t backslashes = 0;
        while (text[at - 1 - backslashes] == '\\') ++backslashes;
        if (backslashes % 2 == 0) return at;
    }
    return text.size();
}

}  // namespace

size_t skip_space(std::string_view text, size_t at) {
    while (at < text.size() && (text[at] == ' ' || text[at] == '\n' || text[at] == '\r' || text[at] == '\t')) ++at;
    return at;
}

std::optional<size_t> read_id_list(std::string_view text, size_t at, std::vector<u64>& ids) {
    if (!has(text, at, '[')) return std::nullopt;
    if (at = skip_space(text, at + 1); has(text, at, ']')) return at + 1;
    if (at < text.size() && is_digit(text[at])) ids.reserve((text.size() - at) / 5);
    while (true) {
        at = skip_space(text, read_short_ids(text, at, ids));
        const auto id = read_id(text, at);
        if (!id) return std::nullopt;
        ids.push_back(*id);
        if (at = skip_space(text, at); has(text, at, ']')) return at + 1;
        if (!has(text, at++, ',')) return std::nullopt;
    }
}

std::optional<size_t> find_field(std::string_view text, std::string_view field) {
    std::ptrdiff_t depth = 0;
    for (size_t at = 0; at < text.size(); ++at) {
        const char byte = text[at];
        depth += (byte == '[' || byte == '{') - (byte == ']' || byte == '}');
        if (byte != '"') continue;
        const size_t start = at + 1;
        at = end_of_string(text, at);
        if (depth != 1 || text.substr(start, at - start) != field) continue;
        if (const size_t colon = skip_space(text, at + 1); has(text, colon, ':')) return skip_space(text, colon + 1);
    }
    return std::nullopt;
}

}  // namespace warmpod
