// Kernels as shared objects for the host.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "device/machine.hpp"

namespace standin {

/// A program is a row of parts: a name, `name_end`, a text, `part_end`. The source comes first, then its
/// headers, then the options, which have no name.
inline constexpr char name_end = '\x1f';
inline constexpr char part_end = '\x1e';

/// One kernel of a program. Most run for less time than optimising them takes, so that is left until one has
/// proved slow. Builds are kept under STANDIN_CACHE, or ~/.cache/tolva-standin.
class HostKernel {
 public:
  HostKernel(const std::string& program, const std::string& entry);

  /// Throws a runtime_error with the compiler's messages.
  const Image& image();
  void charge(double seconds);

  /// The source lines of these offsets into the image.
  std::string describe(const std::vector<std::size_t>& offsets) const;

 private:
  struct File {
    std::string name;
    std::string text;
  };

  void load(const std::string& path, const char* level);

  std::vector<File> files_;
  std::vector<std::string> definitions_;
  std::string stem_;
  std::string path_;
  const Image* image_ = nullptr;
  double seconds_ = 0;
};

}  // namespace standin
