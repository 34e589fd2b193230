// The Python face of the native kernel. warmpod_indexer/kernel/twin.py documents it. The GIL is held throughout.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "batch.h"
#include "json_ids.h"
#include "table.h"
#include "text.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace warmpod {
namespace {

// The bytes of any contiguous Python buffer, for the length of a call.
class Buffer {
  public:
    explicit Buffer(nb::handle object) {
        if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE)) throw nb::python_error();
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(&view_); }

    std::string_view bytes() const { return {static_cast<const char*>(view_.buf), size_t(view_.len)}; }

    Words words() const {
        if (view_.len % 8) throw std::invalid_argument("expected packed 64-bit words");
        return {static_cast<const char*>(view_.buf), size_t(view_.len) / 8};
    }

  private:
    Py_buffer view_;
};

// A new `bytes` of so many words, to be filled before Python sees it.
struct Packed {
    explicit Packed(size_t count) : object(nb::steal(PyBytes_FromStringAndSize(nullptr, 8 * count))) {
        if (!object) throw nb::python_error();
        words = reinterpret_cast<u64*>(PyBytes_AsString(object.ptr()));
    }
    nb::object object;
    u64* words;
};

nb::object pack(const std::vector<u64>& words, std::optional<Span> span) {
    if (!span) return nb::none();
    Packed packed(span->size());
    std::copy(words.begin() + span->begin, words.begin() + span->end, packed.words);
    return packed.object;
}

nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::object chain(u64 parent, nb::handle packed_tokens, u32 size, u32 lookahead) {
    if (!size) throw std::invalid_argument("a block holds at least one token");
    const Buffer buffer(packed_tokens);
    const Words tokens = buffer.words();
    const size_t count = tokens.size > lookahead ? (tokens.size - lookahead) / size : 0;
    Packed keys(count);
    for (size_t block = 0; block < count; ++block)
        keys.words[block] = parent = xxh64({tokens.data + 8 * block * size, size_t{size} + lookahead}, parent);
    return keys.object;
}

nb::object parse_ids(nb::handle json) {
    const Buffer buffer(json);
    const std::string_view text = buffer.bytes();
    std::vector<u64> ids;
    const auto end = read_id_list(text, skip_space(text, 0), ids);
    return end && skip_space(text, *end) == text.size() ? pack(ids, Span{0, ids.size()}) : nb::none();
}

nb::object cut_ids(nb::handle json, nb::handle field) {
    const Buffer buffer(json);
    const std::string_view text = buffer.bytes();
    std::vector<u64> ids;
    const auto start = find_field(text, Buffer(field).bytes());
    const auto end = start ? read_id_list(text, *start, ids) : std::nullopt;
    if (!end) return nb::none();
    const std::string rest = std::string(text.substr(0, *start)).append("[]").append(text.substr(*end));
    return nb::make_tuple(pack(ids, Span{0, ids.size()}), to_bytes(rest));
}

template <typename Unit>
nb::list cut_units(const Unit* text, size_t size, const Marks& marks, size_t shortest) {
    nb::list pieces;
    size_t start = 0;
    do {
        const size_t end = marks.find(text, size, start + shortest);
        pieces.append(nb::make_tuple(start, end, nb::bytes(text + start, sizeof(Unit) * (end - start))));
        start = end;
    } while (start < size);
    return pieces;
}

nb::list cut_text(const nb::str& text, const std::vector<nb::str>& given, u32 shortest) {
    if (!shortest) throw std::invalid_argument("a piece holds at least one character");
    Marks marks;
    for (const nb::str& mark : given) {
        std::u32string characters(nb::len(mark), 0);
        if (characters.empty()) throw std::invalid_argument("a mark holds at least one character");
        for (size_t at = 0; at < characters.size(); ++at) characters[at] = PyUnicode_ReadChar(mark.ptr(), at);
        marks.add(std::move(characters));
    }
    const size_t size = nb::len(text);
    switch (PyUnicode_KIND(text.ptr())) {
        case PyUnicode_1BYTE_KIND: return cut_units(PyUnicode_1BYTE_DATA(text.ptr()), size, marks, shortest);
        case PyUnicode_2BYTE_KIND: return cut_units(PyUnicode_2BYTE_DATA(text.ptr()), size, marks, shortest);
        default: return cut_units(PyUnicode_4BYTE_DATA(text.ptr()), size, marks, shortest);
    }
}

std::optional<size_t> count_values(nb::handle value, u32 max_depth) {
    const bool is_dict = PyDict_CheckExact(value.ptr());
    if (!is_dict && !PyList_CheckExact(value.ptr())) return 0;
    if (!max_depth) return std::nullopt;
    size_t count = 0;
    const auto add = [&](nb::handle member) {
        const auto within = count_values(member, max_depth - 1);
        count += 1 + within.value_or(0);
        return within.has_value();
    };
    if (is_dict) {
        for (auto [_, member] : nb::borrow<nb::dict>(value))
            if (!add(member)) return std::nullopt;
    } else {
        for (nb::handle member : nb::borrow<nb::list>(value))
            if (!add(member)) return std::nullopt;
    }
    return count;
}

nb::tuple split(nb::handle payload) {
    const Buffer buffer(payload);
    const Batch batch = split_batch(buffer.bytes());
    nb::list events;
    for (const Event& event : batch.events)
        events.append(nb::make_tuple(to_bytes(event.rest), pack(batch.hashes, event.hashes), event.parent,
                                     pack(batch.tokens, event.tokens), event.after, event.merged));
    return nb::make_tuple(to_bytes(batch.timestamp), events);
}

u64 key_of(const std::vector<const BlockTable*>& tables, u64 hash) {
    for (const BlockTable* table : tables)
        if (const u64 key = table ? table->key_of(hash) : 0) return key;
    return 0;
}

nb::object keys_of(const std::vector<const BlockTable*>& tables, nb::handle packed_hashes) {
    const Buffer buffer(packed_hashes);
    const Words hashes = buffer.words();
    Packed keys(hashes.size);
    for (size_t at = 0; at < hashes.size; ++at) keys.words[at] = key_of(tables, hashes[at]);
    return keys.object;
}

// Block tables keep their key table alive.
struct SharedKeyTable {
    std::shared_ptr<KeyTable> key_table = std::make_shared<KeyTable>();
};

nb::dict match(const SharedKeyTable& shared, nb::handle keys, std::optional<std::vector<u32>> tables) {
    const Buffer buffer(keys);
    const KeyTable& key_table = *shared.key_table;
    const std::vector<Edge> edges = tables ? key_table.match(buffer.words(), *tables) : key_table.match(buffer.words());
    nb::dict runs;
    for (auto edge = edges.begin(); edge != edges.end();) {
        const u32 table = edge->table;
        nb::list positions;
        for (; edge != edges.end() && edge->table == table; ++edge) positions.append(edge->position);
        runs[nb::int_(table)] = positions;
    }
    return runs;
}

auto furthest(const SharedKeyTable& shared, nb::handle keys, size_t count, u64 seed) {
    return shared.key_table->furthest(Buffer(keys).words(), count, seed);
}

void store(BlockTable& table, nb::handle hashes, nb::handle keys, nb::handle copies) {
    if (copies.is_none()) return table.store(Buffer(hashes).words(), Buffer(keys).words(), nullptr);
    const Buffer buffer(copies);
    const Words counts = buffer.words();
    table.store(Buffer(hashes).words(), Buffer(keys).words(), &counts);
}

nb::tuple dump(const BlockTable& table) {
    Packed hashes(table.size()), keys(table.size()), copies(table.size());
    table.dump(hashes.words, keys.words, copies.words);
    return nb::make_tuple(hashes.object, keys.object, copies.object);
}

}  // namespace
}  // namespace warmpod

NB_MODULE(_native, module) {
    using namespace warmpod;
    // Objects that a server still holds at exit are no leak.
    nb::set_leak_warnings(false);

    module.def("chain", chain);
    module.def("parse_ids", parse_ids);
    module.def("cut_ids", cut_ids);
    module.def("cut_text", cut_text);
    module.def("count_values", count_values, "value"_a.none(), "max_depth"_a);
    module.def("split_batch", split);
    module.def("whole_values", [](nb::handle bytes, size_t most) { return whole_values(Buffer(bytes).bytes(), most); });
    module.def("key_of", key_of);
    module.def("keys_of", keys_of);

    nb::class_<SharedKeyTable>(module, "KeyTable")
        .def(nb::init<>())
        .def_prop_ro("blocks", [](const SharedKeyTable& shared) { return shared.key_table->blocks(); })
        .def_prop_ro("keys", [](const SharedKeyTable& shared) { return shared.key_table->keys(); })
        .def("match", match, "keys"_a, "tables"_a = nb::none())
        .def("furthest", furthest)
        .def("tidy", [](SharedKeyTable& shared, size_t budget) { return shared.key_table->tidy(budget); });

    nb::class_<BlockTable>(module, "BlockTable")
        .def("__init__", [](BlockTable* table, const SharedKeyTable& shared) { new (table) BlockTable(shared.key_table); })
        .def_prop_ro("id", &BlockTable::id)
        .def("__len__", &BlockTable::size)
        .def("store", store, "hashes"_a, "keys"_a, "copies"_a = nb::none())
        .def("remove", [](BlockTable& table, nb::handle hashes) { return table.remove(Buffer(hashes).words()); })
        .def("dump", dump)
        .def("retire", &BlockTable::retire);
}
