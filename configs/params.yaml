# What `dvc repro` runs. These override the package's defaults; docs/reference.md lists every key.

dataset: demo # or food101, vireo172, mit-states, ut-zappos, cgqa, a label table, a folder
data:
  seed: 0

backbone: siglip-b16 # the papers' is clip-l14
views: [original, foreground, depth]
precision: auto
masks:
  model: facebook/sam-vit-base
  resolution: 224
depth: # The demo brings its true depth maps, and so needs no model.
  model: depth-anything/Depth-Anything-V2-Small-hf
tokens:
  grid: null
  dtype: float16

seed: 0
loss: {attribute: 1.0, object: 1.0, pair: 1.0}
score: {pair: 1.0, product: 1.0}
prompts:
  prefix: a photo of
  lr: null # It follows the form of the prompts.
fusion:
  alpha: 0.7 # The paper uses 0.4 on VireoFood-172.
  residual: true
  lr: 3.0e-4
debias:
  lr: 5.0e-5
