#include "table.h"

#include <limits>
#include <random>
#include <stdexcept>

namespace warmpod {
namespace {

constexpr size_t PREFETCH_DISTANCE = 16;

// Calls visit(0), visit(1)... while the slots that later calls will need are fetched from memory.
template <typename Prefetch, typename Visit>
void pipelined(size_t count, Prefetch prefetch, Visit visit) {
    for (size_t at = 0; at < std::min(count, PREFETCH_DISTANCE); ++at) prefetch(at);
    for (size_t at = 0; at < count; ++at) {
        if (at + PREFETCH_DISTANCE < count) prefetch(at + PREFETCH_DISTANCE);
        visit(at);
    }
}

template <typename Counts>
void add(Counts& counts, u64 key, u64 amount) {
    constexpr u64 most = std::numeric_limits<u32>::max();
    counts.update(key, [&](u32 count) { return u32(std::min(most, count + std::min(most, amount))); });
}

// Tells whether there was one to take.
template <typename Counts>
bool take_one(Counts& counts, u64 key) {
    return counts.size() && counts.update(key, [](u32 count) { return count ? count - 1 : 0; });
}

}  // namespace

std::vector<KeyTable::Segment> KeyTable::segments(Words keys) const {
    if (keys.size >= std::numeric_limits<u32>::max()) throw std::invalid_argument("too many keys");
    std::vector<Segment> segments;
    SetId before = 0;
    const auto step = [&](size_t position, SetId set) {
        if (set != before) segments.push_back({u32(position), before = set});
    };
    pipelined(
        keys.size, [&](size_t at) { holders_by_key_.prefetch(keys[at]); },
        [&](size_t at) { step(at, holders_by_key_.get(keys[at])); });
    step(keys.size, 0);
    return segments;
}

std::vector<Edge> KeyTable::match(Words keys) const {
    std::vector<Edge> edges;
    SetId before = 0;
    for (const Segment& segment : segments(keys)) {
        holders_.for_each_difference(before, segment.set, [&](u32 table) { edges.push_back({table, segment.start}); });
        before = segment.set;
    }
    std::stable_sort(edges.begin(), edges.end(), [](Edge a, Edge b) { return a.table < b.table; });
    return edges;
}

std::vector<Edge> KeyTable::match(Words keys, std::vector<u32> tables) const {
    std::sort(tables.begin(), tables.end());
    tables.erase(std::unique(tables.begin(), tables.end()), tables.end());
    const std::vector<Segment> all = segments(keys);
    std::vector<Edge> edges;
    for (const u32 table : tables) {
        bool inside = false;
        for (const Segment& segment : all) {
            if (table >= ids_ || holders_.contains(segment.set, table) == inside) continue;
            edges.push_back({table, segment.start});
            inside = !inside;
        }
    }
    return edges;
}

std::pair<std::vector<u32>, u32> KeyTable::furthest(Words keys, size_t count, u64 seed) const {
    const std::vector<Segment> all = segments(keys);
    std::vector<u32> found, tied;
    std::vector<bool> seen(ids_);
    std::minstd_rand dice(seed);
    // From the end: a table that differs between two segments and has not been seen has its last block in the earlier.
    for (size_t at = all.size(); at-- > 1;) {
        tied.clear();
        holders_.for_each_difference(all[at].set, all[at - 1].set, [&](u32 table) {
            if (!seen[table]) tied.push_back(table);
        });
        for (size_t drawn = 0; drawn < tied.size(); ++drawn) {
            if (found.size() == count) return {found, all[at].start};
            std::swap(tied[drawn], tied[drawn + dice() % (tied.size() - drawn)]);
            found.push_back(tied[drawn]);
            seen[tied[drawn]] = true;
        }
    }
    return {found, 0};
}

bool KeyTable::tidy(size_t budget) {
    std::vector<u64> keys;
    while (!retired_.empty() && budget) {
        Entries& entries = *retired_.back();
        keys.clear();
        entries.key_by_hash.drain(budget, [&](u64, u64 key) { keys.push_back(key); });
        unlist_all(entries, keys);
        budget -= keys.size();
        if (entries.key_by_hash.size()) break;
        unused_ids_.push_back(entries.id);
        retired_.pop_back();
    }
    return !retired_.empty();
}

u32 KeyTable::new_id() {
    if (unused_ids_.empty()) return ids_++;
    const u32 id = unused_ids_.back();
    unused_ids_.pop_back();
    return id;
}

void KeyTable::list(Entries& entries, u64 key) {
    holders_by_key_.update(key, [&](SetId set) {
        if (!holders_.contains(set, entries.id)) return holders_.toggle(set, entries.id);
        add(entries.more_hashes_by_key, key, 1);
        return set;
    });
}

void KeyTable::unlist(Entries& entries, u64 key) {
    if (!take_one(entries.more_hashes_by_key, key))
        holders_by_key_.update(key, [&](SetId set) { return holders_.toggle(set, entries.id); });
}

void KeyTable::unlist_all(Entries& entries, const std::vector<u64>& keys) {
    pipelined(
        keys.size(), [&](size_t at) { holders_by_key_.prefetch(keys[at]); },
        [&](size_t at) { unlist(entries, keys[at]); });
}

BlockTable::BlockTable(std::shared_ptr<KeyTable> key_table) : key_table_(std::move(key_table)), entries_(new Entries), id_(key_table_->new_id()) {
    entries_->id = id_;
}

void BlockTable::store(Words hashes, Words keys, const Words* copies) {
    if (!entries_ || hashes.size != keys.size || (copies && copies->size != keys.size))
        throw std::invalid_argument("the table is retired, or the lists differ in length");
    const auto prefetch = [&](size_t at) {
        entries_->key_by_hash.prefetch(hashes[at]);
        key_table_->holders_by_key_.prefetch(keys[at]);
    };
    pipelined(keys.size, prefetch, [&](size_t at) {
        const u64 hash = hashes[at], key = keys[at];
        u64 added = copies ? (*copies)[at] : 1;
        if (!key || !added) return;
        if (!entries_->key_by_hash.update(hash, [&](u64 known) { return known ? known : key; })) {
            key_table_->list(*entries_, key);
            ++key_table_->blocks_, --added;
        }
        if (added) add(entries_->more_copies_by_hash, hash, added);
    });
    // Purging keeps pace with storing, so that memory is bounded even if nobody tidies.
    key_table_->tidy(2 * keys.size);
}

size_t BlockTable::remove(Words hashes) {
    if (!entries_) return hashes.size;
    std::vector<u64> gone;
    gone.reserve(hashes.size);
    size_t missing = 0;
    const auto prefetch = [&](size_t at) { entries_->key_by_hash.prefetch(hashes[at]); };
    pipelined(hashes.size, prefetch, [&](size_t at) {
        if (take_one(entries_->more_copies_by_hash, hashes[at])) return;
        if (const u64 key = entries_->key_by_hash.update(hashes[at], [](u64) { return u64{0}; })) gone.push_back(key);
        else ++missing;
    });
    key_table_->unlist_all(*entries_, gone);
    key_table_->blocks_ -= gone.size();
    return missing;
}

void BlockTable::dump(u64* hashes, u64* keys, u64* copies) const {
    if (!entries_) return;
    const auto& more = entries_->more_copies_by_hash;
    entries_->key_by_hash.for_each([&](u64 hash, u64 key) {
        *hashes++ = hash, *keys++ = key, *copies++ = u64{1} + (more.size() ? more.get(hash) : 0);
    });
}

void BlockTable::retire() {
    if (!entries_) return;
    key_table_->blocks_ -= size();
    key_table_->retired_.push_back(std::move(entries_));
}

}  // namespace warmpod
