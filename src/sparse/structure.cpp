#include "sparse/structure.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "sparse/convert.hpp"

namespace tolva::detail::sparse {
namespace {

constexpr std::int64_t narrow_limit = std::numeric_limits<std::int32_t>::max();

std::int64_t read_index(const void* array, DType type, std::int64_t position, Device device,
                        const Context& context) {
  const std::size_t size = item_size(type);
  const std::byte* address = static_cast<const std::byte*>(array) + position * size;
  std::int64_t wide = 0;
  std::int32_t narrow = 0;
  void* target = type == DType::int64 ? static_cast<void*>(&wide) : &narrow;
  if (device.is_cuda()) {
    cuda::copy_bytes(target, address, size, {device.index, context.stream});
    cuda::synchronize({device.index, context.stream});
  } else {
    std::memcpy(target, address, size);
  }
  return wide + narrow;
}

TensorView keep_copy(const TensorView& array, DType type, Storage& storage, const Context& context) {
  void* memory = storage.take(array.shape[0] * item_size(type), context);
  TensorView kept{memory, type, array.device, array.shape, {1}};
  Scratch::run("matrix", array.device, context, [&](Scratch& scratch) { copy(array, kept, scratch); });
  return kept;
}

template <class Take>
Index transposed_index(const Index& index, TransposedArrays& arrays, const Take& take) {
  const Pattern& a = index.pattern;
  arrays = {take(a.entries), take(a.columns + 1), take(a.entries)};
  return {{arrays.indices, arrays.indptr, a.columns, a.rows, a.entries, a.block_columns, a.block_rows},
          index.type,
          nullptr,
          arrays.order};
}

}  // namespace

Structure::Structure(const Arrays& arrays, Shape shape, Shape block)
    : shape_(shape),
      block_(block),
      indices_(arrays.indices),
      indptr_(arrays.indptr),
      copies_(arrays.indices.device) {}

Structure::~Structure() { delete transposed_.load(); }

Index Structure::borrowed_index(Scratch& scratch) const {
  Pattern pattern{nullptr,
                  nullptr,
                  shape_.rows / block_.rows,
                  shape_.columns / block_.columns,
                  indices_.shape[0],
                  block_.rows,
                  block_.columns};
  const bool fits = std::max({pattern.rows, pattern.columns, pattern.entries}) < narrow_limit;
  const DType type = fits ? promote(indices_.dtype, indptr_.dtype) : DType::int64;
  pattern.indices = dense_data(indices_, type, scratch);
  pattern.indptr = dense_data(indptr_, type, scratch);
  return {pattern, type};
}

void Structure::check(std::string_view operation, const Index& index, const Context& context) const {
  const Faults faults = backend(device()).check(index, device(), context);
  const Pattern& a = index.pattern;
  const auto read = [&](const void* array, std::int64_t position) {
    return read_index(array, index.type, position, device(), context);
  };
  if (faults.indptr) {
    const std::int64_t position = *faults.indptr;
    const std::int64_t value = read(a.indptr, position);
    if (position == 0 && value != 0) {
      fail<ValueError>(operation, ": indptr must start at 0 but holds ", value, " at position 0");
    }
    if (position > 0 && value < read(a.indptr, position - 1)) {
      fail<ValueError>(operation, ": indptr must not fall but goes from ", read(a.indptr, position - 1),
                       " to ", value, " at position ", position);
    }
    fail<ValueError>(operation, ": indptr must end at the number of entries, ", a.entries, ", but holds ",
                     value, " at position ", position);
  }
  if (faults.indices) {
    fail<ValueError>(operation, ": indices must be from 0 to ", a.columns - 1, " but hold ",
                     read(a.indices, *faults.indices), " at position ", *faults.indices);
  }
}

void Structure::inspect(Kept& kept, const Context& context) const {
  kept.inspection = backend(device()).inspect(kept.index, kept.storage, device(), context);
  kept.index.inspection = kept.inspection.get();
}

void Structure::adopt(const Context& context) {
  if (device().is_cuda()) release_retired(device().index);
  const Context own_memory{.stream = context.stream};
  indices_ = keep_copy(indices_, indices_.dtype, copies_, own_memory);
  indptr_ = keep_copy(indptr_, indptr_.dtype, copies_, own_memory);
  prepare("matrix", false, own_memory);

  auto kept = std::make_unique<Kept>(device());
  Scratch::run("matrix", device(), own_memory, [&](Scratch& scratch) {
    kept->index = borrowed_index(scratch);
    if (scratch.live() && device().is_cuda()) check("matrix", kept->index, own_memory);
  });
  // Checked indices lose nothing in 32 bits, which saves a third of the traffic of a product with a vector.
  Pattern& a = kept->index.pattern;
  const DType type = std::max({a.rows, a.columns, a.entries}) < narrow_limit ? DType::int32 : DType::int64;
  const auto as_type = [&](const TensorView& array) {
    return array.dtype == type ? array.data : keep_copy(array, type, kept->storage, own_memory).data;
  };
  a.indices = as_type(indices_);
  a.indptr = as_type(indptr_);
  kept->index.type = type;
  inspect(*kept, own_memory);
  forward_ = std::move(kept);
}

void Structure::prepare(std::string_view operation, bool transposed, const Context& context) const {
  if (forward_ == nullptr) {
    if (device().is_cuda()) return;
    Scratch::run(operation, device(), context, [&](Scratch& scratch) {
      const Index index = borrowed_index(scratch);
      if (scratch.live()) check(operation, index, context);
    });
    return;
  }
  copies_.note_use(context);
  forward_->storage.note_use(context);
  if (!transposed || transposed_.load() != nullptr) return;
  // Inspection waits, which a capture forbids. The graph then builds the index anew at each replay.
  if (device().is_cuda() && cuda::is_capturing({device().index, context.stream})) return;

  auto kept = std::make_unique<Kept>(device());
  const Context own_memory{.stream = context.stream};
  TransposedArrays arrays{};
  kept->index = transposed_index(forward_->index, arrays, [&](std::int64_t count) {
    return kept->storage.take(count * item_size(forward_->index.type), own_memory);
  });
  Scratch::run(operation, device(), own_memory,
               [&](Scratch& scratch) { backend(device()).transpose(forward_->index, arrays, scratch); });
  inspect(*kept, own_memory);
  const Kept* expected = nullptr;
  if (transposed_.compare_exchange_strong(expected, kept.get())) std::ignore = kept.release();
}

Index Structure::index(bool transposed, Scratch& scratch) const {
  if (const Kept* kept = transposed ? transposed_.load() : nullptr) {
    kept->storage.note_use(scratch.context());
    return kept->index;
  }
  const Index given = forward_ != nullptr ? forward_->index : borrowed_index(scratch);
  if (!transposed) return given;
  TransposedArrays arrays{};
  const Index result = transposed_index(
      given, arrays, [&](std::int64_t count) { return scratch.take(count, item_size(given.type)); });
  backend(device()).transpose(given, arrays, scratch);
  return result;
}

std::size_t Structure::inspection_bytes() const {
  const Kept* transposed = transposed_.load();
  return (forward_ != nullptr ? forward_->storage.bytes() : 0) +
         (transposed != nullptr ? transposed->storage.bytes() : 0);
}

const void* values_in_order(const Matrix& a, const Index& index, DType type, Scratch& scratch) {
  const void* values = dense_data(a.data(), type, scratch);
  if (index.order == nullptr) return values;
  const Pattern& pattern = index.pattern;
  const GatherParams params{values,          index.order,           scratch.take(a.nnz(), item_size(type)),
                            pattern.entries, pattern.block_columns, pattern.block_rows};
  backend(scratch.device()).gather(params, type, index.type, scratch);
  return params.target;
}

}  // namespace tolva::detail::sparse
