// Kernels in which the cause of a stall is known. A test finds a line by the word after its `//`.
#include <cuda_pipeline.h>

extern "C" {

__global__ void either_branch(const float* a, const float* b, const int* table, float* out, int n) {
    int i = threadIdx.x;
    float value;
    if (blockIdx.x < n) {
        value = __ldcg(a + i);  // first
    } else {
#pragma unroll 1
        for (int k = 0; k < n; k++) i = table[i];  // chase
        value = __ldcs(b + i);  // second
    }
    out[threadIdx.x] = value * value;  // waits
}

__global__ void guarded(const float* a, const float* b, float* out, int n) {
    float value;
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %0, 7;" : : "r"(n));
    asm volatile("@p ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(a + threadIdx.x));  // then
    asm volatile("@!p ld.global.cs.f32 %0, [%1]; }" : "+f"(value) : "l"(b + threadIdx.x));  // otherwise
    out[threadIdx.x] = value * value;  // waits
}

__global__ void pass_before(const float* in, float* out, int n) {
    float total = 1, value = __ldcg(in + threadIdx.x);  // before
#pragma unroll 1
    for (int k = 1; k < n; k++) {  // loop
        total *= value;  // waits
        value = __ldcs(in + k * 32 + threadIdx.x + (total > 2));  // later
    }
    out[threadIdx.x] = total + value;
}

__global__ void arrived(const int* index, const int* in, int* out) {
    int at = index[threadIdx.x];  // early
    int value = in[at];  // late
    out[threadIdx.x] = at ^ value;  // waits
}

__global__ void two_memories(const float* in, float* out) {
    __shared__ float tile[1024];
    tile[threadIdx.x] = threadIdx.x;
    __syncthreads();  // barrier
    float far = in[threadIdx.x * 32];  // global
    float near = tile[threadIdx.x * 32 % 1024];  // shared
    out[threadIdx.x] = far * near;  // waits
}

__global__ void copied_ahead(const float4* in, float* out) {
    __shared__ float4 tile[256];
    __pipeline_memcpy_async(tile + threadIdx.x, in + threadIdx.x, 16);  // copy
    __pipeline_commit();
    __pipeline_wait_prior(0);  // waits
    out[threadIdx.x] = tile[threadIdx.x ^ 1].x;
}

__global__ void lost_suffix(const float* in, float* out) {
    float value = in[threadIdx.x];
    value = value * 0.1;  // widened
    out[threadIdx.x] = value;  // waits
}

__global__ void divided(const float* in, float* out, float by) {
    float value = in[threadIdx.x];
    value = value / by;  // exact
    value = __expf(value);  // fast
    out[threadIdx.x] = value;
}

__global__ void already_fast(const float* in, float* out) {
    float a = in[threadIdx.x], b = in[threadIdx.x + 32];
    out[threadIdx.x] = __expf((((((a * b + a) * a + b) * a + b) * a + b) * a + b) * a + b);  // fast
    out[threadIdx.x + 32] = sqrtf(b);  // exact
}

__global__ void spilled(const float* in, float* out, int n) {
    float values[512];
#pragma unroll 1
    for (int k = 0; k < 512; k++) values[k] = in[k * 32 + threadIdx.x];
    float value = values[n];  // local
    out[threadIdx.x] = value * value;  // waits
}

__device__ __forceinline__ float fetch(const float* in, int at) {
    return __ldg(in + at);  // fetch
}

__device__ __forceinline__ float row_product(const float* in, int row, int n) {
    float total = 1;
#pragma unroll 1
    for (int k = 0; k < n; k++)  // columns
        total *= fetch(in, row * n + k);  // product
    return total;
}

__global__ void nested(const float* in, float* out, int n) {
#pragma unroll 1
    for (int row = threadIdx.x; row < n; row += 32)  // rows
        out[row] = row_product(in, row, n);  // call
}

__device__ __noinline__ float squared(const float* in) {
    float value = __ldcg(in);  // inside
    return value * value;  // square
}

__global__ void called_twice(const float* in, float* out) {
    out[0] = squared(in + threadIdx.x);  // once
    out[1] = squared(in + 2 * threadIdx.x + 9);  // again
}

}
