// The arithmetic of the fused kernels for one value, which CPUs and GPUs share. `V` is a float on a
// GPU, and a SIMD vector on a CPU.
//
// Each SIMD target compiles its own copy, so this has no include guard. Include it in a namespace
// that declares `constant(V like, float)`, and `exponential(V)`, which may drop a NaN.

template <typename V>
struct Two {
  V first;
  V second;
};

template <typename V>
FARSPAN_HOST_DEVICE inline Two<V> rotated(V first, V second, V cosine, V sine) {
  return {first * cosine - second * sine, first * sine + second * cosine};
}

template <typename V>
FARSPAN_HOST_DEVICE inline V sigmoid(V value) {
  const V one = constant(value, 1);
  return one / (one + exponential(constant(value, 0) - value));
}

template <typename V>
FARSPAN_HOST_DEVICE inline V gated(V gate, V up) {
  return gate * sigmoid(gate) * up;
}

// The gradients of `gate` and `up`, from that of gated().
template <typename V>
FARSPAN_HOST_DEVICE inline Two<V> gated_gradients(V gate, V up, V gradient) {
  const V one = constant(gate, 1);
  const V open = sigmoid(gate);
  const V scaled = gradient * open;
  return {scaled * (gate * (one - open) + one) * up, scaled * gate};
}

// exp(logit - largest), or NaN if either is not finite.
template <typename V>
FARSPAN_HOST_DEVICE inline V softmax_weight(V logit, V largest) {
  const V power = logit - largest;
  return power * constant(power, 0) + exponential(power);
}
