"""What the tests and the benchmarks both need: real servers, mocks, workloads and faults."""
