// Sets of tables, each kept once and named by a 32-bit number.
//
// The blocks of a shared prefix have the same holders, so they share one set. A system prompt on a thousand pods costs
// one set, and a match compares numbers along the prompt and looks into a set only where the number changes.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "xxh64.h"

namespace warmpod {

// 0 is the empty set. An odd number is the set of the one table `number / 2`. An even one is kept in `Holders`.
using SetId = u32;

class Holders {
  public:
    // Moves one reference from `set` to the set with `table` added, or taken out if it is a member.
    SetId toggle(SetId set, u32 table) {
        if (set == 0) return single(table);
        if (set == single(table)) return 0;
        if (set != last_.from || table != last_.table) last_ = {set, table, find_toggled(set, table)};
        const SetId result = last_.to;
        if (kept(result)) ++entry(result).references;
        if (kept(set) && --entry(set).references == 0) forget(set);
        return result;
    }

    bool contains(SetId set, u32 table) const {
        if (!kept(set)) return set == single(table);
        const Members& members = *entries_[set / 2 - 1].members;
        const auto part = std::lower_bound(members.begin(), members.end(), table / 64, before);
        return part != members.end() && part->index == table / 64 && (part->bits >> table % 64 & 1);
    }

    // Visits each table that is in just one of the two sets.
    template <typename Visit>
    void for_each_difference(SetId first, SetId second, Visit visit) const {
        Part only_a, only_b;
        auto [a, a_end] = parts(first, only_a);
        auto [b, b_end] = parts(second, only_b);
        while (a != a_end || b != b_end) {
            const u64 index = std::min(a != a_end ? a->index : ~u64{0}, b != b_end ? b->index : ~u64{0});
            u64 bits = 0;
            if (a != a_end && a->index == index) bits ^= (a++)->bits;
            if (b != b_end && b->index == index) bits ^= (b++)->bits;
            for (; bits; bits &= bits - 1) visit(u32(index * 64 + __builtin_ctzll(bits)));
        }
    }

  private:
    // The members from 64 * index on. Parts are sorted, and none is empty.
    struct Part {
        u64 index, bits;
        bool operator==(const Part& other) const { return index == other.index && bits == other.bits; }
    };
    using Members = std::vector<Part>;
    struct HashMembers {
        size_t operator()(const Members& members) const {
            return xxh64({reinterpret_cast<const char*>(members.data()), 2 * members.size()}, 0);
        }
    };
    struct Entry {
        const Members* members;
        size_t references;
    };

    static SetId single(u32 table) { return 2 * table + 1; }
    static bool kept(SetId set) { return set && set % 2 == 0; }
    static bool before(const Part& part, u64 index) { return part.index < index; }
    Entry& entry(SetId set) { return entries_[set / 2 - 1]; }

    std::pair<const Part*, const Part*> parts(SetId set, Part& only) const {
        if (kept(set)) {
            const Members& members = *entries_[set / 2 - 1].members;
            return {members.data(), members.data() + members.size()};
        }
        only = {set / 2 / 64, u64{1} << set / 2 % 64};
        return {&only, &only + (set != 0)};
    }

    SetId find_toggled(SetId set, u32 table) {
        Part only;
        const auto [begin, end] = parts(set, only);
        scratch_.assign(begin, end);
        auto part = std::lower_bound(scratch_.begin(), scratch_.end(), table / 64, before);
        if (part == scratch_.end() || part->index != table / 64) part = scratch_.insert(part, {table / 64, 0});
        if (!(part->bits ^= u64{1} << table % 64)) scratch_.erase(part);
        if (const Part& first = scratch_.front(); scratch_.size() == 1 && !(first.bits & (first.bits - 1)))
            return single(first.index * 64 + __builtin_ctzll(first.bits));

        if (unused_.empty()) {
            entries_.push_back({});
            unused_.push_back(2 * entries_.size());
        }
        const auto [found, is_new] = ids_.try_emplace(scratch_, unused_.back());
        if (is_new) {
            entry(found->second) = {&found->first, 0};
            unused_.pop_back();
        }
        return found->second;
    }

    void forget(SetId set) {
        ids_.erase(ids_.find(*entry(set).members));
        unused_.push_back(set);
        last_ = {};
    }

    std::unordered_map<Members, SetId, HashMembers> ids_;
    std::vector<Entry> entries_;
    std::vector<SetId> unused_;
    Members scratch_;
    // Neighbouring blocks make the same change, so the last one is remembered.
    struct {
        SetId from;
        u32 table;
        SetId to;
    } last_{};
};

}  // namespace warmpod
