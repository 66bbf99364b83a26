"""llm-assay beside its peers. `benchmarks/compare` runs it; docs/performance.md has the method."""
