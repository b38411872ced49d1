#pragma once

#include <string>
#include <string_view>

namespace farspan {

// Any bytes as text for an element or a quoted attribute. Control characters and bytes that are
// not UTF-8 become U+FFFD.
std::string escape_html(std::string_view text);

}  // namespace farspan
