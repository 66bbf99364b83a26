from entry import running

with running(snakemake) as job:
    from assay.runtimes.onnx.build import export_graph

    export_graph(job.folder("source"), job.output)
