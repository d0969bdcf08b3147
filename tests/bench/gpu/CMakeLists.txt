reflexd_benchmark(gpu_bench reflexd::cpu reflexd::devices reflexd::formats)
