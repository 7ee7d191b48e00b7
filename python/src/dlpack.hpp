// The part of the DLPack ABI, major version 1, that is needed to read another library's arrays.
#pragma once

#include <cstdint>

namespace tolva::python::dlpack {

inline constexpr std::uint32_t major_version = 1;

// NOLINTNEXTLINE(performance-enum-size): the ABI fixes it.
enum class DeviceType : std::int32_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };

enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  floating = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
};

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

/// A capsule named "dltensor" points at a struct that starts with this.
struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device_index;
  std::int32_t rank;
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  ///< Null for a row-major array.
  std::uint64_t byte_offset;
};

/// The table behind a type's `__dlpack_c_exchange_api__`. Its functions return 0, or set a Python error.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  /// May be null. The shape and strides are borrowed from the object.
  int (*borrow)(void* object, Tensor* tensor);
};

}  // namespace tolva::python::dlpack
