# With `--stage joint`: SalientFusion's equations as its paper prints them, without our changes to Eqs. 8 and 10.

backbone: clip-l14
views: [original, foreground, depth]
fusion:
  residual: false
debias:
  normalize: false
