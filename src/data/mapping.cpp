#include "data/mapping.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace farspan {

Mapping::Mapping(const File& file) : size_(file.size()) {
  void* data = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) {
    throw Error("cannot map {}: {}", file.path().string(), std::generic_category().message(errno));
  }
  data_ = {static_cast<std::byte*>(data), [size = size_](void* start) { ::munmap(start, size); }};
}

void Mapping::release() const {
  ::madvise(data_.get(), size_, MADV_DONTNEED);
}

}  // namespace farspan
