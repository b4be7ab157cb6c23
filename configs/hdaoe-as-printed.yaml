# HDA-OE as its paper describes it: an ImageNet ViT, GloVe vectors, and none of our additions.

backbone: vit-b16
views: [original]
hdaoe:
  vectors: [data/glove.6B.300d.txt] # From https://nlp.stanford.edu/projects/glove/
  aliases: {nubuck: suede} # UT-Zappos has a word that the smaller files may lack.
  shortcut: false
  pairing: object
  mixing: false
  average_epochs: 0
  patience: null
