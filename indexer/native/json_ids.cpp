#include "json_ids.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace warmpod {
namespace {

constexpr u64 EACH_BYTE = 0x0101010101010101;
constexpr size_t STRETCH = 512;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

bool has(std::string_view text, size_t at, char byte) { return at < text.size() && text[at] == byte; }

// A bit for each comma among 64 bytes.
u64 find_commas(const char* text) {
    u64 commas = 0;
#ifdef __SSE2__
    for (int at = 0; at < 64; at += 16)
        commas |= u64(_mm_movemask_epi8(_mm_cmpeq_epi8(load<__m128i>(text + at), _mm_set1_epi8(',')))) << at;
#else
    for (int at = 0; at < 64; ++at) commas |= u64{text[at] == ','} << at;
#endif
    return commas;
}

// Turns words of 8 decimal digits into their numbers. False if any byte is no digit.
bool convert_digits(u64* words, size_t count) {
    u64 refused = 0;
#ifdef __SSE2__
    __m128i highest = _mm_setzero_si128();
    words[count] = 0;
    for (size_t at = 0; at < count; at += 2) {
        const __m128i digits = load<__m128i>(words + at);
        highest = _mm_max_epu8(highest, digits);
        const __m128i pairs = _mm_srli_epi16(_mm_mullo_epi16(digits, _mm_set1_epi16(10 << 8 | 1)), 8);
        const __m128i fours = _mm_madd_epi16(pairs, _mm_set1_epi32(1 << 16 | 100));
        const __m128i numbers = _mm_add_epi64(_mm_mul_epu32(fours, _mm_set1_epi32(10000)), _mm_srli_epi64(fours, 32));
        std::memcpy(words + at, &numbers, sizeof numbers);
    }
    refused = _mm_movemask_epi8(_mm_adds_epu8(highest, _mm_set1_epi8(0x76)));
#else
    for (size_t at = 0; at < count; ++at) {
        u64 value = words[at];
        refused |= (value | (value + EACH_BYTE * 0x76)) & EACH_BYTE * 0x80;
        value = (value * 10 + (value >> 8)) & 0x00FF00FF00FF00FF;
        value = (value * 100 + (value >> 16)) & 0x0000FFFF0000FFFF;
        words[at] = (value * 10000 + (value >> 32)) & 0xFFFFFFFF;
    }
#endif
    return !refused;
}

// The quick way through the next `STRETCH` bytes, if they hold only ids of up to 8 digits, each after `Spaces` spaces
// and before a comma. Commas are found first, so that no id waits for the one before. Moves `at` past what it read.
template <int Spaces>
bool read_short_ids(std::string_view text, size_t& at, std::vector<u64>& ids) {
    if (text.size() - at < STRETCH + 16) return false;
    u64 words[STRETCH + 1];
    size_t count = 0;
    const char *const first = text.data() + at, *next = first;
    for (const char* window = first; window < first + STRETCH; window += 64) {
        for (u64 commas = find_commas(window); commas; commas &= commas - 1) {
            const char* const comma = window + __builtin_ctzll(commas);
            const size_t digits = comma - next - Spaces;
            const u64 word = load<u64>(next + Spaces) ^ EACH_BYTE * '0';
            if (digits - 1 >= 8 || (Spaces && *next != ' ') || (!u8(word) && digits > 1)) return false;
            words[count++] = word << (64 - 8 * digits);
            next = comma + 1;
        }
    }
    if (!count || !convert_digits(words, count)) return false;
    ids.insert(ids.end(), words, words + count);
    at += next - first;
    return true;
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
    // After a stretch that the quick way refuses, it is not tried again for as long.
    for (size_t retry_at = at + 1;;) {
        if (at >= retry_at) {
            while (has(text, at, ' ') ? read_short_ids<1>(text, at, ids) : read_short_ids<0>(text, at, ids)) {}
            retry_at = at + STRETCH;
        }
        at = skip_space(text, at);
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
