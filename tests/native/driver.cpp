// Runs the CPU kernels with no Python, for processors that only an emulator offers. It serves the
// calls that tests/driver.py writes to stdin; that file describes the format.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "binding/binder.h"
#include "binding/registry.h"

using namespace iou;

namespace {

struct alignas(64) CacheLine {
  char bytes[64];
};

struct Buffer {
  explicit Buffer(int64_t size) : lines(size / 64 + 1), size(size) {}
  char* get_data() { return lines.data()->bytes; }
  std::vector<CacheLine> lines;
  int64_t size;
};

void read_bytes(void* data, size_t size) {
  if (std::fread(data, 1, size, stdin) != size) std::exit(0);
}

int64_t read_integer() {
  int64_t value;
  read_bytes(&value, sizeof value);
  return value;
}

std::string read_string() {
  std::string text(read_integer(), 0);
  read_bytes(text.data(), text.size());
  return text;
}

void write_bytes(const void* data, int64_t size) {
  std::fwrite(&size, sizeof size, 1, stdout);
  std::fwrite(data, 1, size, stdout);
  std::fflush(stdout);
}

struct OwnedArgument : Argument {
  std::string text;
  std::vector<int64_t> layout;
};

void read_argument(OwnedArgument& argument, std::deque<Buffer>& storages) {
  argument.type = Argument::Type(read_integer());
  if (argument.type == Argument::Type::string) {
    argument.text = read_string();
    argument.string = argument.text.c_str();
    return;
  }
  argument.count = static_cast<int>(read_integer());
  if (argument.type != Argument::Type::tensor) {
    return read_bytes(argument.numbers, argument.count * sizeof(double));
  }
  argument.dtype = DType(read_integer());
  argument.data = storages.at(read_integer()).get_data();
  argument.data = static_cast<char*>(argument.data) + read_integer();
  for (int i = 0; i < 2 * argument.count; ++i) argument.layout.push_back(read_integer());
  argument.sizes = argument.layout.data();
  argument.strides = argument.sizes + argument.count;
}

void serve_call(const Operator& op, int backend) {
  std::deque<Buffer> storages, scratch;
  for (int64_t count = read_integer(); count > 0; --count) {
    Buffer& storage = storages.emplace_back(read_integer());
    read_bytes(storage.get_data(), storage.size);
  }
  const std::vector<Field> fields = op.get_fields();
  std::vector<OwnedArgument> owned(fields.size());
  const Argument* arguments[Binder::kMaxFields] = {};
  for (int64_t count = read_integer(); count > 0; --count) {
    const std::string name = read_string();
    size_t index = 0;
    while (name != fields.at(index).name) ++index;
    read_argument(owned[index], storages);
    arguments[index] = &owned[index];
  }

  const auto allocate = [](void* buffers, int64_t size) -> void* {
    return static_cast<std::deque<Buffer>*>(buffers)->emplace_back(size).get_data();
  };
  std::string error;
  try {
    op.run(arguments, backend, {1, nullptr, &scratch, allocate});
  } catch (const std::invalid_argument& exception) {
    error = std::string("ValueError ") + exception.what();
  } catch (const std::out_of_range& exception) {
    error = std::string("IndexError ") + exception.what();
  }
  write_bytes(error.data(), error.size());
  for (Buffer& storage : storages) write_bytes(storage.get_data(), storage.size);
}

}  // namespace

int main() {
  int backend = static_cast<int>(get_backend_names().size()) - 1;
  while (!is_supported_cpu_backend(get_backend_names()[backend])) --backend;
  const std::string backend_name = get_backend_names()[backend];
  write_bytes(backend_name.data(), backend_name.size());
  for (;;) {
    const std::string name = read_string();
    for (const Operator& op : get_operators()) {
      if (name == op.name) serve_call(op, backend);
    }
  }
}
