from entry import running

with running(snakemake) as job:
    from assay.runtimes.onnx.build import optimize_graph

    optimize_graph(job.folder("exported"), job.output)
