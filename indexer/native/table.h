// The tables of blocks. warmpod_indexer/kernel/twin.py says what each operation means.
#pragma once

#include <memory>
#include <vector>

#include "holders.h"
#include "map.h"

namespace warmpod {

// What one block table holds. Second copies and shared keys are rare, so they are counted apart.
struct Entries {
    u32 id;
    Map<u64, 4> key_by_hash;
    Map<u32, 2> more_copies_by_hash;
    Map<u32, 2> more_hashes_by_key;
};

struct Edge {
    u32 table, position;
};

class KeyTable {
  public:
    size_t blocks() const { return blocks_; }
    size_t keys() const { return holders_by_key_.size(); }
    // Where each table's runs start and end, sorted by table and position.
    std::vector<Edge> match(Words keys) const;
    std::vector<Edge> match(Words keys, std::vector<u32> tables) const;
    std::pair<std::vector<u32>, u32> furthest(Words keys, size_t count, u64 seed) const;
    bool tidy(size_t budget);

  private:
    friend class BlockTable;

    // The keys from `start` on have the same holders, up to the next segment. The last segment is empty.
    struct Segment {
        u32 start;
        SetId set;
    };

    std::vector<Segment> segments(Words keys) const;
    u32 new_id();
    void list(Entries& entries, u64 key);
    void unlist(Entries& entries, u64 key);
    void unlist_all(Entries& entries, const std::vector<u64>& keys);

    Map<SetId, 10> holders_by_key_;
    Holders holders_;
    std::vector<std::unique_ptr<Entries>> retired_;
    std::vector<u32> unused_ids_;
    u32 ids_ = 0;
    size_t blocks_ = 0;
};

class BlockTable {
  public:
    explicit BlockTable(std::shared_ptr<KeyTable> key_table);
    ~BlockTable() { retire(); }

    u32 id() const { return id_; }
    size_t size() const { return entries_ ? entries_->key_by_hash.size() : 0; }
    u64 key_of(u64 hash) const { return entries_ ? entries_->key_by_hash.get(hash) : 0; }
    void store(Words hashes, Words keys, const Words* copies);
    size_t remove(Words hashes);
    // Each array has room for size() words.
    void dump(u64* hashes, u64* keys, u64* copies) const;
    void retire();

  private:
    std::shared_ptr<KeyTable> key_table_;
    std::unique_ptr<Entries> entries_;
    u32 id_;
};

}  // namespace warmpod
