// Encoding and decoding in one pass: outputs = weights × inputs, entry by entry, on strided tiles.

// One row of the table that gpucode.compute.tiles builds.
template <typename T>
struct alignas(16) Tile {
  T* data;
  i64 stride;
  i64 rows;  // Entries beyond rows × columns read as zero and are not written.
  i64 columns;
  const T* row_scale;  // Either scale may be null.
  const T* column_scale;
};

// As many inputs at a time as fit in the registers that the sums leave.
template <typename T, int OUTPUTS, bool COLUMN_SCALES>
constexpr int INPUTS_IN_FLIGHT = OUTPUTS <= 4 ? 4 : (100 - 4 * OUTPUTS) / (COLUMN_SCALES ? 12 : 8);

// A thread's entries of one tile, and their scales. It is read without a branch.
template <typename T, int WIDTH, bool COLUMN_SCALES>
struct Entries {
  Pack<T, WIDTH> values = {}, column_scales;
  T row_scale = 1;

  __device__ void load_scales(const Tile<T>& tile, i64 row, i64 column, bool inside) {
    if (inside && tile.row_scale) row_scale = __ldg(tile.row_scale + row);
    if constexpr (COLUMN_SCALES) {
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) column_scales.value[j] = 1;
      if (inside && tile.column_scale) column_scales = load<T, WIDTH>(tile.column_scale + column);
    }
  }

  __device__ T scale(int j) const {
    return COLUMN_SCALES ? row_scale * column_scales.value[j] : row_scale;
  }
};

// `tiles` holds OUTPUTS outputs and then the inputs, and `weights` a row for each input.
// A thread owns WIDTH adjacent entries of every tile.
template <typename T, int OUTPUTS, int WIDTH, bool COLUMN_SCALES>
__global__ void __launch_bounds__(THREADS, OUTPUTS <= 4 ? 3 : 2)
    mix(const Tile<T>* tiles, const Pack<T, OUTPUTS>* weights, int input_count, i64 packs_per_row) {
  constexpr int AHEAD = INPUTS_IN_FLIGHT<T, OUTPUTS, COLUMN_SCALES>, STAGED = 128 / AHEAD * AHEAD;
  // From global memory, each input's tile and weights would be one more wait.
  __shared__ Tile<T> outputs[OUTPUTS], inputs[STAGED];
  __shared__ Pack<T, OUTPUTS> staged_weights[STAGED];

  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 row = index / packs_per_row;
  const i64 column = (index - row * packs_per_row) * WIDTH;
  const auto reaches = [&](const Tile<T>& tile) {
    return (row < tile.rows) & (column < tile.columns);
  };

  T sums[OUTPUTS][WIDTH] = {};
  int done = 0;
  do {
    if (done) __syncthreads();
    if (const int i = threadIdx.x; i < STAGED) {
      const bool exists = done + i < input_count;
      inputs[i] = exists ? tiles[OUTPUTS + done + i] : Tile<T>{};
      staged_weights[i] = exists ? weights[done + i] : Pack<T, OUTPUTS>{};
    } else if (i < STAGED + OUTPUTS) {
      outputs[i - STAGED] = tiles[i - STAGED];
    }
    __syncthreads();

    for (int first = 0; first < min(STAGED, input_count - done); first += AHEAD) {
      Entries<T, WIDTH, COLUMN_SCALES> entries[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        const Tile<T> tile = inputs[first + i];
        const T* address = tile.data + row * tile.stride + column;
        if (reaches(tile)) entries[i].values = load_once<T, WIDTH>(address);
        entries[i].load_scales(tile, row, column, reaches(tile));
      }
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        const auto weight = staged_weights[first + i];
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
          // A scale of zero removes the entry even if it is not finite.
          const T scale = entries[i].scale(j);
          const T value = scale == T(0) ? T(0) : entries[i].values.value[j] * scale;
#pragma unroll
          for (int output = 0; output < OUTPUTS; ++output)
            sums[output][j] += weight.value[output] * value;
        }
      }
    }
  } while ((done += STAGED) < input_count);

#pragma unroll
  for (int output = 0; output < OUTPUTS; ++output) {
    Entries<T, WIDTH, COLUMN_SCALES> entries;
    entries.load_scales(outputs[output], row, column, reaches(outputs[output]));
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) sums[output][j] *= entries.scale(j);
  }
#pragma unroll
  for (int output = 0; output < OUTPUTS; ++output) {
    const Tile<T>& tile = outputs[output];
    Pack<T, WIDTH> pack;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) pack.value[j] = sums[output][j];
    if (reaches(tile))
      *reinterpret_cast<Pack<T, WIDTH>*>(tile.data + row * tile.stride + column) = pack;
  }
}
