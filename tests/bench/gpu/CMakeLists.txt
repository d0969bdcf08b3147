reflexd_benchmark(gpu_bench reflexd::client reflexd::cpu reflexd::devices
                  reflexd::formats reflexd::train)
target_sources(gpu_bench PRIVATE client.cc steps.cc sweep.cc training.cc)
