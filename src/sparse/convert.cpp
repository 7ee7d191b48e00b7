#include "sparse/convert.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "core/layout.hpp"
#include "sparse/backend.hpp"

namespace tolva::detail::sparse {

void copy(const TensorView& source, const TensorView& target, Scratch& scratch) {
  if (!scratch.live() || is_empty(target)) return;
  std::vector<Copy::Mode> sorted;
  for (int mode = 0; mode < target.rank(); ++mode) {
    if (target.shape[mode] == 1 || target.strides[mode] == 0) continue;
    sorted.push_back({target.shape[mode], source.strides[mode], target.strides[mode]});
  }
  std::ranges::sort(sorted, {}, [](const Copy::Mode& mode) { return std::abs(mode.target_stride); });

  Copy job{source.data, target.data, source.dtype, target.dtype, source.conj && is_complex(source.dtype)};
  for (const Copy::Mode& mode : sorted) {
    Copy::Mode* last = job.modes.empty() ? nullptr : &job.modes.back();
    if (last != nullptr && mode.source_stride == last->source_stride * last->extent &&
        mode.target_stride == last->target_stride * last->extent) {
      last->extent *= mode.extent;
    } else {
      job.modes.push_back(mode);
    }
  }
  job.modes.resize(std::max<std::size_t>(job.modes.size(), 2), {1, 0, 0});
  const auto fastest =
      std::ranges::find(job.modes.begin() + 1, job.modes.end(), 1, &Copy::Mode::source_stride);
  if (fastest != job.modes.end()) std::swap(job.modes[1], *fastest);
  backend(scratch.device()).copy(job, scratch);
}

void fill_with_zeros(const TensorView& target, Scratch& scratch) {
  const int bytes = item_size(target.dtype);
  void* zero = scratch.take(1, bytes);
  if (!scratch.live()) return;
  if (target.device.is_cuda()) {
    cuda::fill_bytes(zero, 0, bytes, scratch.stream());
  } else {
    std::memset(zero, 0, bytes);
  }
  copy({zero, target.dtype, target.device, target.shape, Dims(target.rank(), 0)}, target, scratch);
}

TensorView temporary(Dims shape, DType type, Scratch& scratch) {
  void* data = scratch.take(element_count(scratch.operation(), shape), item_size(type));
  Dims strides = contiguous_strides(shape);
  return {data, type, scratch.device(), std::move(shape), std::move(strides)};
}

TensorView temporary_like(const TensorView& model, DType type, Scratch& scratch) {
  if (is_empty(model)) return temporary(model.shape, type, scratch);
  std::vector<int> modes(model.rank());
  std::iota(modes.begin(), modes.end(), 0);
  std::ranges::sort(modes, {}, [&](int mode) { return std::abs(model.strides[mode]); });
  Dims stored;
  Dims strides(model.rank(), 0);
  for (const int mode : modes) {
    if (model.strides[mode] == 0) continue;
    strides[mode] = element_count(scratch.operation(), stored);
    stored.push_back(model.shape[mode]);
  }
  void* data = scratch.take(element_count(scratch.operation(), stored), item_size(type));
  return {data, type, scratch.device(), model.shape, std::move(strides)};
}

TensorView converted(const TensorView& tensor, DType type, Scratch& scratch) {
  if (is_stored_as(tensor, type)) return tensor;
  TensorView result = temporary_like(tensor, type, scratch);
  copy(tensor, result, scratch);
  return result;
}

void* dense_data(const TensorView& tensor, DType type, Scratch& scratch) {
  if (is_stored_as(tensor, type) && is_contiguous(tensor)) return tensor.data;
  const TensorView result = temporary(tensor.shape, type, scratch);
  copy(tensor, result, scratch);
  return result.data;
}

TensorView swapped(TensorView tensor, int first, int second) {
  const auto position = [&](int mode) { return mode < 0 ? mode + tensor.rank() : mode; };
  std::swap(tensor.shape[position(first)], tensor.shape[position(second)]);
  std::swap(tensor.strides[position(first)], tensor.strides[position(second)]);
  return tensor;
}

TensorView broadcast_to(std::string_view operation, std::string_view role, const TensorView& tensor,
                        const Dims& shape) {
  const int missing = static_cast<int>(shape.size()) - tensor.rank();
  bool fits = missing >= 0;
  for (int mode = 0; fits && mode < tensor.rank(); ++mode) {
    fits = tensor.shape[mode] == 1 || tensor.shape[mode] == shape[missing + mode];
  }
  if (!fits) {
    fail<ValueError>(operation, ": ", role, " must broadcast to ", format_dims(shape), " but has shape ",
                     format_dims(tensor.shape));
  }
  return {tensor.data,
          tensor.dtype,
          tensor.device,
          shape,
          kernel::broadcast_strides(tensor, static_cast<int>(shape.size())),
          tensor.conj};
}

}  // namespace tolva::detail::sparse
