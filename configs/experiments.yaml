# Laid over params.yaml by the pipelines in stages/, so that they finish on a CPU.

tokens:
  grid: 4
  dtype: float16
prompts:
  seed: 0 # Every row and seed starts from one `prompts` run. null trains it for each seed.
hdaoe:
  epochs: 6 # The paper's 30 overfit a few thousand photos: validation peaks by the third.
