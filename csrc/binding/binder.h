// Fills an operator's params from the arguments of a call. The Python package explains mistakes to
// users; the checks here keep every access in bounds, for direct calls of registered operators too.
#pragma once

#include <cstddef>
#include <initializer_list>

#include "common/tensor_view.h"

namespace iou {

struct Argument;
struct Field;

// A core dimension: the size that it must have (1 broadcasts to it), or where to store its size.
struct Dim {
  Dim(int64_t expected) : expected(expected) {}
  Dim(int expected) : expected(expected) {}
  Dim(int64_t* inferred) : inferred(inferred) {}
  int64_t expected = 0;
  int64_t* inferred = nullptr;
};

// `Params::bind(Binder&)` must visit the same fields in the same order on every call: options and
// inputs, then `broadcast`, then outputs. Failed checks throw std::invalid_argument.
class Binder {
 public:
  using Dims = std::initializer_list<Dim>;
  static constexpr int kMaxFields = 32;

  // Reads `arguments[i]` into the ith field; a null pointer stands for None.
  explicit Binder(const Argument* const* arguments) : arguments_(arguments) {}
  // Reads nothing, and describes each field in `fields`.
  explicit Binder(Field* fields) : fields_(fields) {}

  // An option that is None leaves its field as it is, and returns false.
  bool option(const char* name, double& value);
  bool option(const char* name, int64_t& value);
  bool option(const char* name, bool& value);

  // A string among `choices`, which are in the order of the enum.
  template <class Enum, std::size_t Count>
  void option(const char* name, Enum& value, const char* const (&choices)[Count]) {
    value = static_cast<Enum>(read_choice(name, choices, Count));
  }

  // A list of numbers with the given names, for a struct of that many doubles.
  template <class Struct, std::size_t Count>
  bool option_list(const char* name, Struct& values, const char* const (&names)[Count]) {
    static_assert(sizeof values == Count * sizeof(double));
    return read_numbers(name, &values, names, Count);
  }

  // A tensor [batch..., core...]. Its batch strides are set by `broadcast`.
  void input(const char* name, View& view, Dims core = {});
  bool optional_input(const char* name, View& view, Dims core = {});
  // An optional tensor of the shape `core`, with no batch dimensions.
  bool unbatched_input(const char* name, View& view, Dims core = {});

  // Broadcasts the batch dimensions of the inputs so far, and merges them where possible.
  void broadcast(Shape& batch);

  // Optional contiguous tensors of `count` elements.
  bool output(const char* name, Output& output, int64_t count);
  template <class T>
  bool output(const char* name, T*& data, DType dtype, int64_t count) {
    Output typed = {};
    const bool is_present = read_output(name, typed, count, &dtype);
    data = static_cast<T*>(typed.data);
    return is_present;
  }

  void require(bool condition, const char* message) const;
  // Refuses a call that would evaluate more than 2^40 pairs: the product of `sizes`.
  void limit_pair_count(std::initializer_list<int64_t> sizes) const;

  int get_field_count() const { return field_count_; }

 private:
  struct BatchedInput {
    const char* name;
    View* view;
    const Argument* argument;
    int rank;
  };

  const Argument* consume_argument(const char* name, const char* const* choices = nullptr,
                                   int count = 0);
  int read_choice(const char* name, const char* const* choices, int count);
  bool read_numbers(const char* name, void* values, const char* const* names, int count);
  bool read_output(const char* name, Output& output, int64_t count, const DType* dtype);
  void merge_dimensions(Shape& batch);

  const Argument* const* arguments_ = nullptr;
  Field* fields_ = nullptr;
  int field_count_ = 0;
  BatchedInput inputs_[kMaxFields];
  int input_count_ = 0;
};

}  // namespace iou
