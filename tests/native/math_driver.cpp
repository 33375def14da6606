// Evaluates common/math.h for tests/test_math.py.
//
//   math_driver FUNCTION float32|float64 scalar|vector < (x, y) arrays > results
#include <cstdio>
#include <string>
#include <vector>

#include "common/math.h"
#include "cpu/simd.h"

namespace iou::IOU_TARGET {

template <class V>
V evaluate_function(const std::string& name, V x, V y) {
  if (name == "exp") return exp(x);
  if (name == "expm1") return expm1(x);
  if (name == "log") return log(x);
  if (name == "log1p") return log1p(x);
  if (name == "pow") return pow(x, y);
  if (name == "sqrt") return sqrt(x);
  if (name == "sigmoid") return sigmoid(x);
  if (name == "softplus") return softplus(x);
  if (name == "sigmoid_of_negative") return evaluate_logistic(x).sigmoid_of_negative;
  if (name == "softplus_of_negative") return evaluate_logistic(x).softplus_of_negative;
  if (name == "sin") return sincos(x).sin;
  if (name == "cos") return sincos(x).cos;
  if (name == "sin_degrees") return sincos(x, true).sin;
  if (name == "cos_degrees") return sincos(x, true).cos;
  return V(kNaN);
}

// The input holds all x and then all y. Their count is a multiple of every vector width.
template <class T>
void evaluate_stream(const std::string& name, bool use_vectors) {
  using V = SimdVector<T>;
  std::vector<T> input;
  for (T value; fread(&value, sizeof value, 1, stdin) == 1;) input.push_back(value);
  const size_t count = input.size() / 2;
  T *x = input.data(), *y = x + count;
  for (size_t i = 0; i < count; i += use_vectors ? V::count : 1) {
    if (use_vectors) {
      evaluate_function(name, V::load(x + i), V::load(y + i)).store(x + i);
    } else {
      x[i] = evaluate_function(name, x[i], y[i]);
    }
  }
  fwrite(x, sizeof(T), count, stdout);
}

}  // namespace iou::IOU_TARGET

int main(int argc, char** argv) {
  using namespace iou::IOU_TARGET;
  if (argc != 4) return 2;
  const auto run =
      argv[2] == std::string("float32") ? evaluate_stream<float> : evaluate_stream<double>;
  run(argv[1], argv[3] == std::string("vector"));
}
