#pragma once

namespace farspan::kernel {

// The factors of one update. SGD uses only the two scales and the step size.
struct AdamWStep {
  float grad_scale;
  float weight_scale;  // 1 - learning rate * weight decay
  float first_share;   // 1 - beta1
  float second_share;  // 1 - beta2
  float step_size;     // the learning rate over the first moment's bias correction
  float root_scale;    // 1 / sqrt(the second moment's bias correction)
  float epsilon;
};

}  // namespace farspan::kernel
