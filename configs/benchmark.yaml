# What `dvc repro stages/benchmark/dvc.yaml` runs.

dataset: ut-zappos # or mit-states, cgqa
data:
  root: null # The folder that holds images/ and the .t7 file, if it is not data/<dataset>.
backbone: clip-l14
views: [original]
tokens:
  grid: 4
