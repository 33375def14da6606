#include "binding/binder.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "binding/argument.h"

namespace iou {
namespace {

[[noreturn]] void throw_invalid_argument(const char* name, const std::string& problem) {
  throw std::invalid_argument(std::string(name) + " " + problem);
}

[[noreturn]] void throw_size_mismatch(const char* name, int64_t size, int dim, int64_t expected) {
  throw_invalid_argument(name, "has size " + std::to_string(size) + " in dimension " +
                                   std::to_string(dim) + "; expected 1 or " +
                                   std::to_string(expected) + " to broadcast");
}

void require_type(const char* name, const Argument& argument, Argument::Type type) {
  if (argument.type != type) throw_invalid_argument(name, "has the wrong type");
}

// Returns the number of batch dimensions.
int read_core_dimensions(const char* name, const Argument& tensor, View& view, Binder::Dims core) {
  require_type(name, tensor, Argument::Type::tensor);
  view = {};
  view.data = tensor.count_elements() ? static_cast<const char*>(tensor.data) : nullptr;
  view.dtype = tensor.dtype;
  const int rank = tensor.count - static_cast<int>(core.size());
  if (rank < 0 || rank > kMaxRank)
    throw_invalid_argument(name, "has too few or too many dimensions");
  int dim = rank;
  for (const Dim& expected : core) {
    const int64_t size = tensor.sizes[dim];
    if (expected.inferred) {
      *expected.inferred = size;
    } else if (size != expected.expected && size != 1) {
      throw_size_mismatch(name, size, dim, expected.expected);
    }
    view.step[dim - rank] = size == 1 ? 0 : tensor.strides[dim] * get_element_size(view.dtype);
    ++dim;
  }
  return rank;
}

}  // namespace

const Argument* Binder::consume_argument(const char* name, const char* const* choices, int count) {
  if (field_count_ == kMaxFields) throw_invalid_argument(name, "exceeds Binder::kMaxFields");
  if (!fields_) return arguments_[field_count_++];
  fields_[field_count_++] = {name, choices, count};
  return nullptr;
}

void Binder::require(bool condition, const char* message) const {
  if (!condition && !fields_) throw std::invalid_argument(message);
}

void Binder::limit_pair_count(std::initializer_list<int64_t> sizes) const {
  double product = 1;
  for (const int64_t size : sizes) product *= static_cast<double>(size);
  require(product <= kMaxPairCount, "the call would evaluate more than 2**40 pairs");
}

bool Binder::option(const char* name, double& value) {
  const Argument* const argument = consume_argument(name);
  if (!argument) return false;
  require_type(name, *argument, Argument::Type::number);
  value = argument->numbers[0];
  return true;
}

bool Binder::option(const char* name, int64_t& value) {
  double number = 0;
  if (!option(name, number)) return false;
  value = number == number ? static_cast<int64_t>(std::clamp(number, -0x1p62, 0x1p62)) : 0;
  return true;
}

bool Binder::option(const char* name, bool& value) {
  double number = 0;
  if (!option(name, number)) return false;
  value = number != 0;
  return true;
}

int Binder::read_choice(const char* name, const char* const* choices, int count) {
  const Argument* const argument = consume_argument(name, choices, count);
  if (!argument) return 0;
  require_type(name, *argument, Argument::Type::string);
  for (int index = 0; index < count; ++index) {
    if (std::strcmp(argument->string, choices[index]) == 0) return index;
  }
  throw_invalid_argument(name, std::string("has the unknown value '") + argument->string + "'");
}

bool Binder::read_numbers(const char* name, void* values, const char* const* names, int count) {
  const Argument* const argument = consume_argument(name, names, count);
  if (!argument) return false;
  require_type(name, *argument, Argument::Type::numbers);
  // A shorter list comes from a program that was exported before the last options existed.
  if (argument->count > count)
    throw_invalid_argument(name, "has more than " + std::to_string(count) + " entries");
  std::memcpy(values, argument->numbers, argument->count * sizeof(double));
  return true;
}

bool Binder::optional_input(const char* name, View& view, Dims core) {
  const Argument* const tensor = consume_argument(name);
  if (!tensor) return false;
  inputs_[input_count_++] = {name, &view, tensor, read_core_dimensions(name, *tensor, view, core)};
  return true;
}

void Binder::input(const char* name, View& view, Dims core) {
  if (!optional_input(name, view, core) && !fields_)
    throw_invalid_argument(name, "must be a tensor, got None");
}

bool Binder::unbatched_input(const char* name, View& view, Dims core) {
  const Argument* const tensor = consume_argument(name);
  if (!tensor) return false;
  if (read_core_dimensions(name, *tensor, view, core) != 0)
    throw_invalid_argument(name, "has too many dimensions");
  view.flat = true;
  return true;
}

void Binder::broadcast(Shape& batch) {
  batch.rank = 0;
  std::fill_n(batch.size, kMaxRank, 1);
  for (int i = 0; i < input_count_; ++i) {
    const auto& [name, view, tensor, rank] = inputs_[i];
    batch.rank = std::max(batch.rank, rank);
    for (int dim = 0; dim < rank; ++dim) {
      const int64_t size = tensor->sizes[rank - 1 - dim];
      if (size == 1) continue;
      if (batch.size[dim] != 1 && batch.size[dim] != size) {
        throw_size_mismatch(name, size, rank - 1 - dim, batch.size[dim]);
      }
      batch.size[dim] = size;
      view->stride[dim] = tensor->strides[rank - 1 - dim] * get_element_size(view->dtype);
    }
  }
  double count = 1;
  for (int dim = 0; dim < batch.rank; ++dim) count *= static_cast<double>(batch.size[dim]);
  require(count <= 0x1p53, "the batch dimensions broadcast to more than 2**53 entries");
  batch.count = static_cast<int64_t>(count);
  if (batch.count == 0) batch.rank = 0;
  merge_dimensions(batch);
  input_count_ = 0;
}

void Binder::merge_dimensions(Shape& batch) {
  BatchedInput* const end = inputs_ + input_count_;
  const auto is_continuation = [&](const BatchedInput& input, int inner, int outer) {
    return input.view->stride[outer] == input.view->stride[inner] * batch.size[inner];
  };
  int rank = 0;
  for (int dim = 0; dim < batch.rank; ++dim) {
    if (batch.size[dim] == 1) continue;
    if (rank > 0 && std::all_of(inputs_, end, [&](const BatchedInput& input) {
          return is_continuation(input, rank - 1, dim);
        })) {
      batch.size[rank - 1] *= batch.size[dim];
      continue;
    }
    batch.size[rank] = batch.size[dim];
    for (auto* input = inputs_; input != end; ++input) {
      input->view->stride[rank] = input->view->stride[dim];
    }
    ++rank;
  }
  batch.rank = rank;
  for (auto* input = inputs_; input != end; ++input) {
    input->view->flat = true;
    for (int dim = 1; dim < rank; ++dim) input->view->flat &= is_continuation(*input, dim - 1, dim);
  }
}

bool Binder::read_output(const char* name, Output& output, int64_t count, const DType* dtype) {
  const Argument* const tensor = consume_argument(name);
  if (!tensor) return false;
  require_type(name, *tensor, Argument::Type::tensor);
  if (dtype ? tensor->dtype != *dtype : tensor->dtype >= DType::i64) {
    throw_invalid_argument(name, "has the wrong dtype");
  }
  if (tensor->count_elements() != count) {
    throw_invalid_argument(name, "has " + std::to_string(tensor->count_elements()) +
                                     " elements; the inputs give " + std::to_string(count));
  }
  int64_t stride = 1;
  for (int dim = tensor->count - 1; count && dim >= 0; stride *= tensor->sizes[dim--]) {
    if (tensor->sizes[dim] != 1 && tensor->strides[dim] != stride)
      throw_invalid_argument(name, "is not contiguous");
  }
  output = {count ? tensor->data : nullptr, tensor->dtype};
  return true;
}

bool Binder::output(const char* name, Output& output, int64_t count) {
  return read_output(name, output, count, nullptr);
}

}  // namespace iou
