// A hash map from 64-bit words to non-zero values, made for tens of millions of entries.
//
// It is split into shards that grow and shrink on their own, so that no resize takes long. Probing is linear, and an
// erase shifts its neighbours back: with no tombstones, churn costs neither memory nor speed.
#pragma once

#include <algorithm>
#include <array>
#include <random>

#include "pages.h"
#include "words.h"

namespace warmpod {

// Each map orders its entries differently. Filling one in another's order would otherwise pile them up.
inline u64 random_multiplier() {
    static std::mt19937_64 generator{std::random_device{}()};
    return generator() | 1;
}

template <typename Value, int ShardBits>
class Map {
  public:
    struct [[gnu::packed]] Slot {
        u64 key;
        Value value;  // 0 marks an empty slot.
    };

    Map() = default;
    Map(const Map&) = delete;
    Map& operator=(const Map&) = delete;
    ~Map() {
        for (Shard& shard : shards_) release(shard);
    }

    size_t size() const { return size_; }

    void prefetch(u64 key) const {
        const u64 mixed = mix(key);
        const Shard& shard = shards_[shard_of(mixed)];
        const auto address = reinterpret_cast<std::uintptr_t>(shard.slots) + sizeof(Slot) * home(shard, mixed);
        __builtin_prefetch(reinterpret_cast<const void*>(address));
        __builtin_prefetch(reinterpret_cast<const void*>(address + 64));
        asm volatile("");  // Or GCC finds that this function has no effect, and drops every call to it.
    }

    // The key's value, or 0.
    Value get(u64 key) const {
        const u64 mixed = mix(key);
        const Shard& shard = shards_[shard_of(mixed)];
        return shard.size ? probe(shard, key, mixed)->value : 0;
    }

    // Replaces the key's value, or 0, with change(it), where 0 erases. Returns the value before.
    template <typename Change>
    Value update(u64 key, Change change) {
        const u64 mixed = mix(key);
        Shard& shard = shards_[shard_of(mixed)];
        Slot* slot = shard.size ? probe(shard, key, mixed) : nullptr;
        const Value before = slot ? slot->value : 0, after = change(before);
        if (before && after) {
            slot->value = after;
        } else if (before) {
            erase(shard, slot);
        } else if (after) {
            if (!slot || u64{shard.size} * 8 >= u64{shard.capacity} * 5) {
                resize(shard);
                slot = probe(shard, key, mixed);
            }
            *slot = {key, after};
            ++shard.size, ++size_;
        }
        return before;
    }

    template <typename Visit>
    void for_each(Visit visit) const {
        for (const Shard& shard : shards_)
            for (u32 at = 0; at < shard.capacity; ++at)
                if (shard.slots[at].value) visit(shard.slots[at].key, shard.slots[at].value);
    }

    // Takes out up to `limit` entries. From then on, the map can only be drained further.
    template <typename Visit>
    void drain(size_t limit, Visit visit) {
        for (Shard& shard : shards_) {
            while (shard.size && limit) {
                const Slot& slot = shard.slots[shard.drained++];
                if (slot.value) visit(slot.key, slot.value), --shard.size, --size_, --limit;
            }
            if (shard.size) return;
            release(shard);
        }
    }

  private:
    struct Shard {
        Slot* slots = nullptr;
        u32 capacity = 0, size = 0, drained = 0;
    };

    u64 mix(u64 key) const {
        key *= 0x9E3779B97F4A7C15;
        return (key ^ key >> 32) * multiplier_;
    }
    static size_t shard_of(u64 mixed) { return mixed >> (64 - ShardBits); }
    static u32 home(const Shard& shard, u64 mixed) { return (mixed << ShardBits >> 32) * shard.capacity >> 32; }
    static u32 next(const Shard& shard, u32 at) { return at + 1 == shard.capacity ? 0 : at + 1; }

    // The key's slot, or the empty one where it belongs.
    static Slot* probe(const Shard& shard, u64 key, u64 mixed) {
        u32 at = home(shard, mixed);
        while (shard.slots[at].value && shard.slots[at].key != key) at = next(shard, at);
        return shard.slots + at;
    }

    void erase(Shard& shard, Slot* slot) {
        u32 hole = slot - shard.slots;
        for (u32 at = next(shard, hole); shard.slots[at].value; at = next(shard, at)) {
            // An entry may move into the hole unless its home lies between the two. Unsigned distances wrap in order.
            const bool moves = u32(at - home(shard, mix(shard.slots[at].key))) >= u32(at - hole);
            shard.slots[hole] = shard.slots[at];
            hole = moves ? at : hole;
        }
        shard.slots[hole].value = 0;
        --shard.size, --size_;
        if (!shard.size) release(shard);
        else if (shard.capacity > 32 && shard.size < shard.capacity / 6) resize(shard);
    }

    // Leaves the shard about two fifths full. The share varies, so that shards do not all grow in the same instant.
    void resize(Shard& shard) {
        const u64 sixteenths = 38 + (&shard - shards_.data()) % 8;
        const u64 wanted = std::max<u64>(8, shard.size * sixteenths / 16);
        const u32 capacity = Pages::usable(wanted * sizeof(Slot)) / sizeof(Slot);
        const Shard fresh{static_cast<Slot*>(Pages::allocate(capacity * sizeof(Slot))), capacity, shard.size, 0};
        for (u32 at = 0; at < shard.capacity; ++at)
            if (const Slot slot = shard.slots[at]; slot.value) *probe(fresh, slot.key, mix(slot.key)) = slot;
        release(shard);
        shard = fresh;
    }

    static void release(Shard& shard) {
        Pages::release(shard.slots, shard.capacity * sizeof(Slot));
        shard = {};
    }

    std::array<Shard, size_t{1} << ShardBits> shards_{};
    size_t size_ = 0;
    const u64 multiplier_ = random_multiplier();
};

}  // namespace warmpod
