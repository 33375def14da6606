// Similarity matrices and their gradients on the CPU.
#include "cpu/huge_pages.h"
#include "cpu/integer_range.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/tiles.h"
#include "ops/pairwise/params.h"

namespace iou::IOU_TARGET {
namespace {

// A tile's rows lie too far apart for the hardware prefetcher.
constexpr int64_t kPrefetchRows = 3;

// Rotated pairs cost several times as much.
template <class E>
constexpr int64_t kPairWork = E::kBoxSize == 4 ? 1 : 8;

template <class T, class E>
IOU_LOOP void fill_rows(const T* rows, int64_t row_count, bool are_rows_regular,
                        const ColumnTile<T, E>& columns, const PairSpec& spec, T* values,
                        int64_t row_step, int64_t column_step) {
  using V = SimdVector<T>;
  const LossSettings<T> settings = make_settings<T>(spec);
  const int64_t column_count = columns.count;
  // In a contiguous tile, a row's last vector may run into the rows that are written after it.
  const bool is_contiguous = column_step == 1 && row_step == column_count;
  for (int64_t row = 0; row < row_count; ++row) {
    T* const line = values + row * row_step;
    const int64_t writable = is_contiguous ? (row_count - row) * column_count : column_count;
    columns.template for_each_result<Grads::none>(
        rows + E::kBoxSize * row, are_rows_regular, settings, [=](int64_t v, const auto& result) {
          const int64_t column = v * V::count;
          prefetch(line, (kPrefetchRows * row_step + column * column_step) * sizeof(T));
          store_partial(line + column * column_step, result.value, writable - column, column_step);
        });
  }
}

template <class T, class E>
void run_forward(const PairwiseParams& params, const ExecutionContext& context) {
  using Tile = BoxTile<T, E::kBoxSize>;
  const PairSpec& spec = params.spec;
  const int64_t row_tiles = ceil_div(params.row_count, kBlockRows);
  const int64_t column_tiles = ceil_div(params.column_count, kBlockRows);
  const int64_t tiles = row_tiles * column_tiles, pairs = params.row_count * params.column_count;
  const int64_t batch_count = params.batch.count;
  const int64_t row_step = params.value_step[0], column_step = params.value_step[1];
  advise_huge_pages(params.values.data,
                    batch_count * pairs * get_element_size(params.values.dtype));

  const auto fill_tile = [&](int64_t task) {
    const int64_t entry = task / tiles, tile = task % tiles;
    const Range row_range = get_partition(params.row_count, tile / column_tiles, row_tiles);
    const Range column_range =
        get_partition(params.column_count, tile % column_tiles, column_tiles);
    const Tile rows(params.a, params.batch, entry, row_range.first, row_range.end);
    const ColumnTile<T, E> columns(
        Tile(params.b, params.batch, entry, column_range.first, column_range.end), spec.format);
    const bool is_regular = is_tile_regular<E>(rows, spec.format);
    const int64_t first = entry * pairs + rows.first * row_step + columns.first * column_step;
    if (params.values.dtype == kDTypeOf<T>) {
      return fill_rows(rows.boxes, rows.count, is_regular, columns, spec,
                       static_cast<T*>(params.values.data) + first, row_step, column_step);
    }
    for (int64_t row = 0; row < rows.count; ++row) {
      T line[kBlockRows];
      fill_rows(rows.get_row(row), 1, is_regular, columns, spec, line, 0, 1);
      store_numbers(line, columns.count, params.values, first + row * row_step);
    }
  };
  parallel_for(batch_count * tiles, batch_count * pairs * kPairWork<E>, context, fill_tile);
}

// Adds one tile's share to the gradients of its rows and its columns. A similarity is 1 - loss,
// hence the subtractions.
template <class T, class E>
IOU_LOOP void add_tile_grads(const BoxTile<T, E::kBoxSize>& rows, const ColumnTile<T, E>& columns,
                             const PairSpec& spec, const View& grad_output, const char* tile,
                             T* grad_rows, T* grad_columns) {
  using V = SimdVector<T>;
  constexpr int kBoxSize = E::kBoxSize;
  const LossSettings<T> settings = make_settings<T>(spec);
  const int64_t row_step = grad_output.step[0], column_step = grad_output.step[1];
  const bool reads_in_place =
      grad_output.dtype == kDTypeOf<T> && column_step == sizeof(T) && columns.count % V::count == 0;
  const bool is_regular = is_tile_regular<E>(rows, settings.format);
  alignas(64) T copy[kBlockRows] = {};
  BoxOf<V, kBoxSize> column_sums[ColumnTile<T, E>::kMaxVectors];
  for (int64_t v = 0; v < columns.vector_count; ++v) column_sums[v] = fill_box<kBoxSize>(V(0));

  for (int64_t row = 0; row < rows.count; ++row) {
    const char* const line = tile + row * row_step;
    const char* const scales = reads_in_place ? line : reinterpret_cast<const char*>(copy);
    if (!reads_in_place) gather_numbers(line, grad_output.dtype, column_step, columns.count, copy);
    auto row_sum = fill_box<kBoxSize>(V(0));
    columns.template for_each_result<Grads::both>(
        rows.get_row(row), is_regular, settings, [&](int64_t v, const auto& result) {
          prefetch(line, kPrefetchRows * row_step + v * kVectorBytes);
          V scale = V::load(scales + v * kVectorBytes);
          row_sum = row_sum + result.grad_pred * scale;
          column_sums[v] = column_sums[v] + result.grad_target * scale;
        });
    if (!grad_rows) continue;
    for_each_coordinate(row_sum,
                        [&](int c, V sum) { grad_rows[kBoxSize * row + c] -= sum_lanes(sum); });
  }

  alignas(64) T sums[kBoxSize * kBlockRows];
  for (int64_t v = 0; v < columns.vector_count; ++v) {
    store_boxes(sums + kBoxSize * v * V::count, column_sums[v]);
  }
  for (int64_t i = 0; i < kBoxSize * columns.count; ++i) grad_columns[i] -= sums[i];
}

// The longer side fills the lanes and is cut into partitions. Each owns its columns' gradients and
// one partial sum of the rows'.
template <class T, class E>
void run_backward(const PairwiseParams& params, const ExecutionContext& context) {
  using Tile = BoxTile<T, E::kBoxSize>;
  constexpr int kBoxSize = E::kBoxSize;
  const PairSpec& spec = params.spec;
  const View& grad_output = params.grad_output;
  const int64_t batch_count = params.batch.count,
                partition_count = count_partitions(params.column_count);
  const int64_t row_values = kBoxSize * params.row_count,
                task_count = batch_count * partition_count;
  const int64_t work = 4 * batch_count * params.row_count * params.column_count * kPairWork<E>;
  T* const partial_sums = context.allocate<T>(params.grad_a.data ? task_count * row_values : 0);

  parallel_for(task_count, work, context, [&](int64_t task) {
    const int64_t entry = task / partition_count;
    const Range column_range =
        get_partition(params.column_count, task % partition_count, partition_count);
    T* const grad_rows = partial_sums ? partial_sums + task * row_values : nullptr;
    if (grad_rows) memset(grad_rows, 0, row_values * sizeof(T));
    for (int64_t column = column_range.first; column < column_range.end; column += kBlockRows) {
      const ColumnTile<T, E> columns(Tile(params.b, params.batch, entry, column, column_range.end),
                                     spec.format);
      T grad_columns[kBoxSize * kBlockRows] = {};
      for (int64_t row = 0; row < params.row_count; row += kBlockRows) {
        const char* const tile = get_element_address(grad_output, params.batch, entry) +
                                 row * grad_output.step[0] + column * grad_output.step[1];
        add_tile_grads(Tile(params.a, params.batch, entry, row, params.row_count), columns, spec,
                       grad_output, tile, grad_rows ? grad_rows + kBoxSize * row : nullptr,
                       grad_columns);
      }
      if (!params.grad_b.data) continue;
      store_numbers(grad_columns, kBoxSize * columns.count, params.grad_b,
                    kBoxSize * (entry * params.column_count + column));
    }
  });

  for (int64_t entry = 0; partial_sums && entry < batch_count; ++entry) {
    T* const total = partial_sums + entry * partition_count * row_values;
    for (int64_t partition = 1; partition < partition_count; ++partition) {
      for (int64_t i = 0; i < row_values; ++i) total[i] += total[partition * row_values + i];
    }
    store_numbers(total, row_values, params.grad_a, entry * row_values);
  }
}

}  // namespace

void run(const PairwiseParams& arguments, const ExecutionContext& context) {
  PairwiseParams params = arguments;
  if (params.batch.count * params.row_count * params.column_count == 0) return;
  use_float32_if_exact(params.spec, params.batch, params.a, params.row_count, params.b,
                       params.column_count, context);
  const bool is_tall = params.row_count > params.column_count;
  if (params.grad_output.data) {
    using Sets = KindSets<OnlyKind<Kind::iou>, OnlyKind<Kind::giou>, FamilyKinds>;
    return dispatch_evaluator<Sets>(params.spec, [&]<class T, class E>(T, E) {
      run_backward<T, E>(is_tall ? params.transpose() : params, context);
    });
  }
  dispatch_evaluator<EachFamilyKind, KindSets<FamilyKinds>>(
      params.spec, [&]<class T, class E>(T, E) {
        // Scattered stores pay only where the columns would leave most lanes empty.
        const bool is_thin = is_tall && 2 * params.column_count < SimdVector<T>::count &&
                             params.values.dtype == kDTypeOf<T>;
        run_forward<T, E>(is_thin ? params.transpose() : params, context);
      });
}

}  // namespace iou::IOU_TARGET
