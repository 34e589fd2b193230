#include "batch.h"

#include "msgpack.h"

namespace warmpod {
namespace {

constexpr size_t MAX_EVENTS = 1 << 20;

// Numbered by their positions in an event that is an array.
enum Field : u64 { OTHER = 0, HASHES = 1, PARENT = 2, TOKENS = 3 };

Field field_named(std::string_view name) {
    if (name == "block_hashes") return HASHES;
    if (name == "parent_block_hash") return PARENT;
    return name == "token_ids" ? TOKENS : OTHER;
}

std::optional<u64> read_hash(Reader& reader) {
    const auto digest = reader.binary();
    if (!digest) return reader.integer();
    u64 hash = 0;
    for (const char byte : digest->substr(digest->size() > 8 ? digest->size() - 8 : 0)) hash = hash << 8 | u8(byte);
    return hash;
}

// Appends an array's elements to `out`. If `read_one` refuses one, `out` is left as it was.
template <typename ReadOne>
std::optional<Span> read_list(Reader& reader, std::vector<u64>& out, bool plain_integers, ReadOne read_one) {
    const auto count = reader.array();
    if (!count) return std::nullopt;
    const Span span{out.size(), out.size() + *count};
    out.resize(span.end);
    for (size_t at = span.begin; at < span.end; ++at) {
        if (plain_integers && (at += reader.unsigned_integers(&out[at], span.end - at)) == span.end) break;
        const std::optional<u64> word = read_one();
        if (!word) return out.resize(span.begin), std::nullopt;
        out[at] = *word;
    }
    return span;
}

class Splitter {
  public:
    explicit Splitter(std::string_view payload) : reader_(payload) {}

    Batch split() {
        const auto elements = reader_.array();
        if (!elements || *elements < 2) throw std::invalid_argument("a batch is an array of two or more elements");
        const char* timestamp = reader_.at;
        reader_.skip();
        batch_.timestamp = {timestamp, size_t(reader_.at - timestamp)};
        const auto events = reader_.array();
        if (!events) throw std::invalid_argument("a batch's second element is an array");
        for (u64 number = 0; number < *events; ++number)
            if (!repeat_event()) read_event(), add_event();
        reader_.skip(*elements - 2);
        if (reader_.left()) throw std::invalid_argument("there are bytes after the batch");
        return std::move(batch_);
    }

  private:
    // The quick way through a run of removals: an event whose bytes differ from the last one's in its one hash only.
    bool repeat_event() {
        if (before_hash_.empty()) return false;
        Reader reader = reader_;
        const auto expect = [&](std::string_view bytes) {
            if (reader.left() < bytes.size() || std::memcmp(reader.at, bytes.data(), bytes.size())) return false;
            return reader.at += bytes.size(), true;
        };
        if (!expect(before_hash_) || !expect("\x91")) return false;
        u64 hash;
        if (!reader.unsigned_integers(&hash, 1)) {
            const auto other = read_hash(reader);
            if (!other) return false;
            hash = *other;
        }
        if (!expect(after_hash_)) return false;
        batch_.hashes.push_back(hash);
        ++batch_.events.back().hashes->end, ++batch_.events.back().merged;
        reader_ = reader;
        return true;
    }

    void read_event() {
        event_.rest.clear();
        event_.hashes = event_.tokens = std::nullopt;
        event_.parent = event_.after = std::nullopt;
        const char* const start = copied_to_ = reader_.at;
        if (const auto elements = reader_.array()) {
            for (u64 position = 0; position < *elements; ++position)
                read_field(position <= TOKENS ? Field(position) : OTHER);
        } else if (const auto pairs = reader_.map()) {
            for (u64 pair = 0; pair < *pairs; ++pair) {
                const auto name = reader_.string();
                if (!name) reader_.skip();
                read_field(name ? field_named(*name) : OTHER);
            }
        } else {
            reader_.skip();
        }
        event_.rest.append(copied_to_, reader_.at);
        before_hash_ = after_hash_ = {};
        if (event_.hashes && !event_.tokens && !event_.parent) {
            before_hash_ = {start, size_t(hashes_begin_ - start)};
            after_hash_ = {copied_to_, size_t(reader_.at - copied_to_)};
        }
    }

    void read_field(Field field) {
        const char* const start = reader_.at;
        bool taken = false;
        if (field == HASHES && !event_.hashes) {
            event_.hashes = read_list(reader_, batch_.hashes, true, [&] { return read_hash(reader_); });
            taken = event_.hashes.has_value();
            hashes_begin_ = start;
        } else if (field == PARENT && !event_.parent) {
            taken = (event_.parent = read_hash(reader_)).has_value();
        } else if (field == TOKENS && !event_.tokens) {
            taken = read_tokens();
        }
        if (taken) {
            event_.rest.append(copied_to_, start).push_back('\xC0');
            copied_to_ = reader_.at;
        } else {
            reader_.at = start;
            reader_.skip();
        }
    }

    bool read_tokens() {
        Reader ahead = reader_;
        const bool paired = ahead.array().value_or(0) && ahead.array();
        std::optional<u64> second;
        event_.tokens = read_list(reader_, batch_.tokens, !paired, [&]() -> std::optional<u64> {
            if (!paired) return reader_.integer();
            if (reader_.array() != u64{2}) return std::nullopt;
            const auto first = reader_.integer();
            return first && (second = reader_.integer()) ? first : std::nullopt;
        });
        if (event_.tokens) event_.after = second;
        return event_.tokens.has_value();
    }

    bool continues(const Event& run) const {
        if (!run.hashes || !event_.hashes || run.rest != event_.rest) return false;
        if (!run.tokens || !event_.tokens) return !run.tokens && !event_.tokens && !run.parent && !event_.parent;
        return run.hashes->size() == run.merged && event_.hashes->size() == 1 &&
               event_.parent == batch_.hashes[run.hashes->end - 1] &&
               run.tokens->size() == run.merged * event_.tokens->size() &&
               run.after.has_value() == event_.after.has_value();
    }

    void add_event() {
        if (batch_.events.empty() || !continues(batch_.events.back())) {
            if (batch_.events.size() == MAX_EVENTS) throw std::invalid_argument("the batch has too many events");
            batch_.events.push_back(event_);
            return;
        }
        Event& run = batch_.events.back();
        run.hashes->end = event_.hashes->end;
        if (run.tokens) run.tokens->end = event_.tokens->end;
        run.after = event_.after;
        ++run.merged;
    }

    Reader reader_;
    Batch batch_;
    Event event_;
    const char* copied_to_ = nullptr;
    const char* hashes_begin_ = nullptr;
    std::string_view before_hash_, after_hash_;
};

}  // namespace

Batch split_batch(std::string_view payload) { return Splitter(payload).split(); }

std::pair<size_t, size_t> whole_values(std::string_view bytes, size_t most) {
    Reader reader(bytes);
    size_t count = 0, length = 0;
    try {
        for (; count < most; ++count) {
            reader.skip();
            length = reader.at - bytes.data();
        }
    } catch (const std::invalid_argument&) {
        // The next value is cut short, or is not msgpack.
    }
    return {count, length};
}

}  // namespace warmpod
