#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/file.h"

namespace farspan {

// A file that is not empty, mapped for reading. Copies share the map.
class Mapping {
 public:
  explicit Mapping(const File& file);

  std::span<const std::byte> bytes() const { return {data_.get(), size_}; }

  // Stops counting the pages read so far as this process's memory. They stay readable.
  void release() const;

 private:
  size_t size_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace farspan
