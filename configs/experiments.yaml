# Laid over params.yaml by the pipelines in stages/salientfusion and stages/hdaoe, so that they finish on a CPU.

tokens:
  grid: 4
  dtype: float16
prompts:
  seed: 0 # Every row and seed starts from one `prompts` run. null trains it for each seed.
