#include "table.h"

#include <limits>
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

std::vector<Edge> Table::match(Words keys) const {
    if (keys.size >= std::numeric_limits<u32>::max()) throw std::invalid_argument("too many keys");
    std::vector<Edge> edges;
    SetId before = 0;
    const auto step = [&](size_t position, SetId set) {
        if (set == before) return;
        holders_.for_each_difference(before, set, [&](u32 shelf) { edges.push_back({shelf, u32(position)}); });
        before = set;
    };
    pipelined(
        keys.size, [&](size_t at) { holders_by_key_.prefetch(keys[at]); },
        [&](size_t at) { step(at, holders_by_key_.get(keys[at])); });
    step(keys.size, 0);
    std::stable_sort(edges.begin(), edges.end(), [](Edge a, Edge b) { return a.shelf < b.shelf; });
    return edges;
}

bool Table::tidy(size_t budget) {
    std::vector<u64> keys;
    while (!retired_.empty() && budget) {
        Stock& stock = *retired_.back();
        keys.clear();
        stock.key_by_hash.drain(budget, [&](u64, u64 key) { keys.push_back(key); });
        unlist_all(stock, keys);
        budget -= keys.size();
        if (stock.key_by_hash.size()) break;
        unused_ids_.push_back(stock.id);
        retired_.pop_back();
    }
    return !retired_.empty();
}

u32 Table::new_id() {
    if (unused_ids_.empty()) return ids_++;
    const u32 id = unused_ids_.back();
    unused_ids_.pop_back();
    return id;
}

void Table::list(Stock& stock, u64 key) {
    holders_by_key_.update(key, [&](SetId set) {
        if (!holders_.contains(set, stock.id)) return holders_.toggle(set, stock.id);
        add(stock.more_hashes_by_key, key, 1);
        return set;
    });
}

void Table::unlist(Stock& stock, u64 key) {
    if (!take_one(stock.more_hashes_by_key, key))
        holders_by_key_.update(key, [&](SetId set) { return holders_.toggle(set, stock.id); });
}

void Table::unlist_all(Stock& stock, const std::vector<u64>& keys) {
    pipelined(
        keys.size(), [&](size_t at) { holders_by_key_.prefetch(keys[at]); },
        [&](size_t at) { unlist(stock, keys[at]); });
}

Shelf::Shelf(std::shared_ptr<Table> table) : table_(std::move(table)), stock_(new Stock), id_(table_->new_id()) {
    stock_->id = id_;
}

void Shelf::store(Words hashes, Words keys, const Words* copies) {
    if (!stock_ || hashes.size != keys.size || (copies && copies->size != keys.size))
        throw std::invalid_argument("the shelf is retired, or the lists differ in length");
    const auto prefetch = [&](size_t at) {
        stock_->key_by_hash.prefetch(hashes[at]);
        table_->holders_by_key_.prefetch(keys[at]);
    };
    pipelined(keys.size, prefetch, [&](size_t at) {
        const u64 hash = hashes[at], key = keys[at];
        u64 added = copies ? (*copies)[at] : 1;
        if (!key || !added) return;
        if (!stock_->key_by_hash.update(hash, [&](u64 known) { return known ? known : key; })) {
            table_->list(*stock_, key);
            ++table_->blocks_, --added;
        }
        if (added) add(stock_->more_copies_by_hash, hash, added);
    });
    // Purging keeps pace with storing, so that memory is bounded even if nobody tidies.
    table_->tidy(2 * keys.size);
}

size_t Shelf::remove(Words hashes) {
    if (!stock_) return hashes.size;
    std::vector<u64> gone;
    gone.reserve(hashes.size);
    size_t missing = 0;
    const auto prefetch = [&](size_t at) { stock_->key_by_hash.prefetch(hashes[at]); };
    pipelined(hashes.size, prefetch, [&](size_t at) {
        if (take_one(stock_->more_copies_by_hash, hashes[at])) return;
        if (const u64 key = stock_->key_by_hash.update(hashes[at], [](u64) { return u64{0}; })) gone.push_back(key);
        else ++missing;
    });
    table_->unlist_all(*stock_, gone);
    table_->blocks_ -= gone.size();
    return missing;
}

void Shelf::dump(u64* hashes, u64* keys, u64* copies) const {
    if (!stock_) return;
    const auto& more = stock_->more_copies_by_hash;
    stock_->key_by_hash.for_each([&](u64 hash, u64 key) {
        *hashes++ = hash, *keys++ = key, *copies++ = u64{1} + (more.size() ? more.get(hash) : 0);
    });
}

void Shelf::retire() {
    if (!stock_) return;
    table_->blocks_ -= size();
    table_->retired_.push_back(std::move(stock_));
}

}  // namespace warmpod
