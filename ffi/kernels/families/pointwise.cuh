// Runs a tail that has no product, from one read of its inputs.
//
// A thread works through its patch row by row, with the copies of `rows_ahead` rows in flight. All
// of it is unrolled, so what depends on a row or a column alone is computed once.
#pragma once

#include "pointwise/readers.cuh"
#include "pointwise/writers.cuh"

namespace mircuda {

// A `Part` for each index below `Count`, and the shared memory of them all.
template <template <int> class Part, int Count>
struct PartList {
  PartList<Part, Count - 1> others;
  Part<Count - 1> last;

  struct Storage : PartList<Part, Count - 1>::Storage {
    typename Part<Count - 1>::Storage last;
  };

  template <class Action>
  __forceinline__ void each(Storage& storage, Action action) {
    others.each(storage, action);
    action(last, storage.last);
  }
};

template <template <int> class Part>
struct PartList<Part, 0> {
  struct Storage {};

  template <class Action>
  __forceinline__ void each(Storage&, Action) {}
};

template <class Config>
struct Pointwise {
  using Arguments = PointwiseArguments;

  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = Config::resident_blocks;
  static constexpr int kAhead = Config::rows_ahead;
  static_assert(kAhead >= 1 && kAhead <= 8);

  template <int Index>
  using Reader = decltype(patch_reader<Config, Index>());
  template <int Index>
  using Writer = decltype(patch_writer<Config, Index>());
  using Readers = PartList<Reader, Config::input_count>;
  using Writers = PartList<Writer, Config::output_count>;

  union Storage {
    typename Readers::Storage readers;
    typename Writers::Storage writers;  // once every row is read
  };

  static __forceinline__ void run(const Arguments& arguments, Byte* shared) {
    Storage& storage = *reinterpret_cast<Storage*>(shared);
    Place place = find_tile(arguments);
    wait_for_previous_kernel();
    if (arguments.releases_early) release_next_kernel();

    Readers readers;
    Writers writers;
    start_reading(arguments, place, readers, storage);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float rows[Config::output_count][8] = {};
      auto write_row = [&](bool inside) {
        writers.each(storage.writers, [&](auto& writer, auto&) {
          writer.take_row(arguments, place, i, inside, rows[writer.kIndex]);
        });
      };
      wait_for_all_groups_but<kAhead - 1>();
      // The branch also keeps ptxas from mixing rows, for which it would spill. No thread skips
      // the first row, whose work on the columns the others reuse.
      bool inside = is_inside(arguments, place, i);
      if (inside || i == 0) {
        compute_row(readers, storage, i, rows);
        write_row(inside);
      } else {
        write_row(false);
      }
      load_row(arguments, place, i + kAhead, readers, storage);
    }
    finish_writing(arguments, place, writers, storage);
  }

  static __forceinline__ Place find_tile(const Arguments& arguments) {
    int band = divide(blockIdx.x, arguments.tiles_across),
        matrix = divide(band, arguments.tiles_down);
    int row = (band - matrix * arguments.tiles_down.value) * 128;
    int column = (blockIdx.x - band * arguments.tiles_across.value) * 128;
    return {matrix, row, column, arguments.rows, row};
  }

  static __forceinline__ void start_reading(const Arguments& arguments, Place place,
                                            Readers& readers, Storage& storage) {
    readers.each(storage.readers, [&](auto& reader, auto&) { reader.start(arguments, place); });
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load_row(arguments, place, i, readers, storage);
    bool shares = false;
    readers.each(storage.readers, [&](auto& reader, auto& own) {
      reader.share(own);
      shares |= reader.kShares;
    });
    if (shares) __syncthreads();
  }

  // Each row's copies are a group. Empty ones follow the last, so that every wait counts alike.
  static __forceinline__ void load_row(const Arguments& arguments, Place place, int i,
                                       Readers& readers, Storage& storage) {
    if (i < 8) {
      readers.each(storage.readers, [&](auto& reader, auto& own) {
        reader.load_row(arguments, i, is_inside(arguments, place, i), own);
      });
    }
    end_copy_group();
  }

  // Row `i` of the patch, for each output.
  static __forceinline__ void compute_row(Readers& readers, Storage& storage, int i,
                                          float (&rows)[Config::output_count][8]) {
    float read[kMostTailInputs][8] = {};
    readers.each(storage.readers,
                 [&](auto& reader, auto& own) { reader.read_row(own, i, read[reader.kIndex]); });
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      float inputs[kMostTailInputs], outputs[Config::output_count];
#pragma unroll
      for (int k = 0; k < Config::input_count; ++k) inputs[k] = read[k][j];
      Config::tail(0, 0, inputs, outputs);
#pragma unroll
      for (int k = 0; k < Config::output_count; ++k) rows[k][j] = outputs[k];
    }
  }

  static __forceinline__ void finish_writing(const Arguments& arguments, Place place,
                                             Writers& writers, Storage& storage) {
    auto each_writer = [&](auto action) { writers.each(storage.writers, action); };
    int barriers = 0;
    each_writer([&](auto& writer, auto&) { barriers = max(barriers, writer.kBarriers); });
    if (barriers == 0) return;
    __syncthreads();  // the readers' memory becomes the writers'
    each_writer([&](auto& writer, auto& own) { writer.share(own); });
    __syncthreads();
    each_writer([&](auto& writer, auto& own) { writer.combine(arguments, place, own); });
    if (barriers == 1) return;
    __syncthreads();
    each_writer([&](auto& writer, auto& own) { writer.finish(arguments, place, own); });
  }
};

}  // namespace mircuda
