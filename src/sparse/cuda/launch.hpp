// From a kernel's settings to its launch.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <vector>

#include "cuda/kernel.hpp"
#include "sparse/backend.hpp"

namespace tolva::detail::sparse {

/// A device function of sparse/cuda/, with the members of the type C that it is instantiated with.
struct KernelSpec {
  struct Setting {
    template <class T>
    Setting(std::string_view name, T value) : name(name), value(value), is_flag(std::is_same_v<T, bool>) {}

    std::string_view name;
    std::int64_t value;
    bool is_flag;
  };

  std::string_view header;
  std::string_view function;
  std::string_view params;
  DType value = DType::float32;
  DType index = DType::int32;
  int threads = 256;
  int min_blocks = 1;
  std::vector<Setting> settings;
  DType source = DType::float32;
  const kernel::EpilogueProgram* epilogue = nullptr;

  KernelSpec& with(std::initializer_list<Setting> more) {
    settings.insert(settings.end(), more);
    return *this;
  }

  std::shared_ptr<const cuda::Kernel> kernel() const;

  template <class Params>
  void launch(std::int64_t blocks, const Params& arguments, cuda::Stream stream,
              std::int64_t shared_bytes = 0) const {
    if (blocks > 0) kernel()->launch(shape(blocks, shared_bytes), arguments, stream);
  }

  /// Launches at least `count` threads.
  template <class Params>
  void launch_threads(std::int64_t count, const Params& arguments, cuda::Stream stream) const {
    launch(ceil_div(count, threads), arguments, stream);
  }

 private:
  cuda::Launch shape(std::int64_t blocks, std::int64_t shared_bytes) const;
};

/// The largest divisor of `value` that is at most `most`.
inline int largest_divisor(std::int64_t value, int most) {
  while (value % most != 0) --most;
  return most;
}

}  // namespace tolva::detail::sparse
