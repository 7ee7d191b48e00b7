// What every function of the C API does: read its arguments, and turn exceptions into a status.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/function_ref.hpp"
#include "tolva/context.hpp"
#include "tolva/kernel.hpp"
#include "tolva/sparse.hpp"
#include "tolva/tolva.h"

struct tolva_epilogue {
  tolva::Epilogue value;
};

struct tolva_sparse_matrix {
  tolva::sparse::Matrix value;
};

namespace tolva::detail::c_api {

/// How messages name an argument, or an entry of one. No text is made unless the call fails.
struct Role {
  Role(const char* name, std::ptrdiff_t index = -1) : name(name), index(index) {}

  const char* name;
  std::ptrdiff_t index;
};

/// Reads arguments, refusing what the C++ types cannot hold. The C++ API checks the rest.
class Call {
 public:
  explicit Call(const char* operation) : operation_(operation) {}

  [[noreturn]] void refuse(Role role, std::string_view problem) const;

  template <class T>
  T& required(T* pointer, Role role) const {
    if (pointer == nullptr) refuse(role, "is null");
    return *pointer;
  }

  template <class T>
  std::span<const T> array(const T* first, std::size_t count, Role role) const {
    return count == 0 ? std::span<const T>() : std::span(&required(first, role), count);
  }

  /// Where a new handle goes. It stays null if the call fails.
  template <class Handle>
  Handle*& new_handle(Handle** place) const {
    return required(place, "the place for the new handle") = nullptr;
  }

  /// A struct that carries its size, from a caller whose header may be older or newer. Null gives zeros.
  template <class Struct>
  Struct sized(const Struct* given, Role role) const {
    Struct copy{};
    if (given != nullptr) read_sized(given, &copy, sizeof copy, role);
    if constexpr (requires { copy.reserved; }) {
      if (copy.reserved != 0) refuse(role, "has a reserved field that is not 0");
    }
    return copy;
  }

  std::int64_t bounded(std::int64_t value, std::int64_t last, Role role) const;

  template <class Enum>
  Enum choice(std::int64_t value, Enum last, Role role) const {
    return static_cast<Enum>(bounded(value, static_cast<std::int64_t>(last), role));
  }

  std::string_view text(const char* given, Role role) const { return &required(given, role); }
  std::optional<DType> dtype(tolva_dtype given, Role role = "dtype") const;
  TensorView tensor(const tolva_tensor* given, Role role) const;
  std::optional<TensorView> optional_tensor(const tolva_tensor* given, Role role) const;
  std::vector<TensorView> tensors(const tolva_tensor* given, std::size_t count, const char* role) const;
  Context context(const tolva_context* given) const;

  void write(const Dims& extents, tolva_shape* shape) const;
  void write(std::string_view text, char* buffer, std::size_t capacity, std::size_t* length) const;

 private:
  void read_sized(const void* given, void* copy, std::size_t known, Role role) const;

  const char* operation_;
};

/// Runs `body`. If it throws, keeps the message for this thread.
tolva_status guarded(const char* operation, FunctionRef<void(const Call&)> body) noexcept;

inline tolva_dtype to_c(DType type) { return TOLVA_BOOL + static_cast<tolva_dtype>(type); }

inline Epilogue epilogue_of(const tolva_epilogue* handle) {
  return handle != nullptr ? handle->value : Epilogue();
}

}  // namespace tolva::detail::c_api
