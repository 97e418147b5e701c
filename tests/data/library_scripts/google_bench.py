"""Two benchmarks under Google Benchmark's Python binding."""

import google_benchmark as benchmark


@benchmark.register
def small_sum(state):
    while state:
        sum(range(10))


@benchmark.register
@benchmark.option.arg(1000)
@benchmark.option.unit(benchmark.kMicrosecond)
def large_sum(state):
    while state:
        sum(range(state.range(0)))


benchmark.main()
