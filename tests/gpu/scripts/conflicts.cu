// Sums the columns of a tile in shared memory, with bank conflicts and without, and prints what the padding gains.
#include <cstdio>

template <int Width>
__device__ __forceinline__ float column_sum(volatile float (*tile)[Width]) {
    float total = 0;
    for (int k = 0; k < 32; k++) total += tile[threadIdx.x][k];  // bank_conflicts
    return total;
}

template <int Width>
__global__ void sums(float* out, int passes) {
    __shared__ float tile[32][Width];
    for (int row = threadIdx.y; row < 32; row += 8) tile[row][threadIdx.x] = row;
    __syncthreads();
    float total = 0;
    for (int pass = 0; pass < passes; pass++) total += column_sum<Width>(tile);
    out[(blockIdx.x * 8 + threadIdx.y) * 32 + threadIdx.x] = total;
}

template <int Width>
float milliseconds(float* out) {
    cudaEvent_t start, end;
    cudaEventCreate(&start);
    cudaEventCreate(&end);
    sums<Width><<<2048, dim3(32, 8)>>>(out, 16);
    cudaEventRecord(start);
    sums<Width><<<2048, dim3(32, 8)>>>(out, 16);
    cudaEventRecord(end);
    cudaEventSynchronize(end);
    float elapsed = 0;
    cudaEventElapsedTime(&elapsed, start, end);
    return elapsed;
}

int main() {
    float* out;
    cudaError_t error = cudaMalloc(&out, 2048 * 256 * sizeof *out);
    if (!error) std::printf("gain: %f\n", milliseconds<32>(out) / milliseconds<33>(out));
    if (!error) error = cudaDeviceSynchronize();
    if (error) std::puts(cudaGetErrorString(error));
    return error != cudaSuccess;
}
