// Zeroed memory for the maps, which goes back to the system the moment it is freed.
//
// malloc keeps what lies between live blocks, and asking it to trim a large heap stalls for tens of milliseconds.
// One mapping for each shard would run into the kernel's limit on mappings. So address ranges are cut from a few large
// mappings and kept for reuse, while their pages are given back.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <vector>

#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__)
#define WARMPOD_OWN_PAGES
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace warmpod {

inline void* allocate_on_heap(size_t bytes) {
    void* memory = std::calloc(bytes, 1);
    return memory ? memory : throw std::bad_alloc();
}

#ifdef WARMPOD_OWN_PAGES

class Pages {
  public:
    // A request for `bytes` may as well be for this many.
    static size_t usable(size_t bytes) { return bytes < page ? bytes : (bytes + page - 1) / page * page; }

    static void* allocate(size_t bytes) {
        if (bytes < page) return allocate_on_heap(bytes);
        std::vector<char*>& ranges = unused(bytes);
        if (ranges.empty()) map_more(ranges, size_t{1} << size_class(bytes));
        char* const memory = ranges.back();
        ranges.pop_back();
#ifdef MADV_POPULATE_WRITE
        madvise(memory, bytes, MADV_POPULATE_WRITE);  // Cheaper than a fault for each page. Old kernels refuse it.
#endif
        return memory;
    }

    static void release(void* memory, size_t bytes) {
        if (bytes < page) return std::free(memory);
        // Locked pages cannot be given back, and would not be zero for their next user.
        if (madvise(memory, bytes, MADV_DONTNEED)) std::memset(memory, 0, bytes);
        unused(bytes).push_back(static_cast<char*>(memory));
    }

  private:
    static constexpr size_t SMALLEST_MAPPING = 4 << 20;
    static inline const size_t page = sysconf(_SC_PAGESIZE);

    // A range is a power of two long. Its untouched end costs nothing.
    static int size_class(size_t bytes) { return 64 - __builtin_clzll(bytes - 1); }

    static std::vector<char*>& unused(size_t bytes) {
        static auto* const by_class = new std::vector<char*>[64];  // Never destroyed, since maps may outlive statics.
        return by_class[size_class(bytes)];
    }

    static void map_more(std::vector<char*>& ranges, size_t range) {
        const size_t bytes = std::max(range, SMALLEST_MAPPING);
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void* const mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (mapping == MAP_FAILED) throw std::bad_alloc();
        madvise(mapping, bytes, MADV_NOHUGEPAGE);
        for (size_t at = 0; at < bytes; at += range) ranges.push_back(static_cast<char*>(mapping) + at);
    }
};

#else

struct Pages {
    static size_t usable(size_t bytes) { return bytes; }
    static void* allocate(size_t bytes) { return allocate_on_heap(bytes); }
    static void release(void* memory, size_t) { std::free(memory); }
};

#endif

}  // namespace warmpod
