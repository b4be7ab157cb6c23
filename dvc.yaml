# The shards are not DVC outputs: DVC would wipe them before a rerun, or keep a second copy.
# Each precompute stage leaves a small receipt of its rows instead, and runs resume by themselves in runs/.
# `make share` gives the shards to `dvc push`.
vars:
  - settings: --config configs/params.yaml

stages:
  dataset:
    desc: Notice any change to the labels or photos. It reads only the files that have changed.
    cmd: pipeline check ${settings} --quick --receipt cache/receipts/dataset.json
    always_changed: true
    params:
      - configs/params.yaml: [dataset, data]
    outs:
      - cache/receipts/dataset.json

  tokens-original:
    cmd: pipeline precompute ${settings} --only tokens-original --only hidden --receipt cache/receipts/tokens-original.json
    deps: [cache/receipts/dataset.json]
    params:
      - configs/params.yaml: [backbone, precision, tokens]
    outs:
      - cache/receipts/tokens-original.json

  masks:
    cmd: pipeline precompute ${settings} --only masks --receipt cache/receipts/masks.json
    deps: [cache/receipts/dataset.json]
    params:
      - configs/params.yaml: [masks, precision, views]
    outs:
      - cache/receipts/masks.json

  depth:
    cmd: pipeline precompute ${settings} --only depth --receipt cache/receipts/depth.json
    deps: [cache/receipts/dataset.json]
    params:
      - configs/params.yaml: [depth, precision, views]
    outs:
      - cache/receipts/depth.json

  tokens-foreground:
    cmd: pipeline precompute ${settings} --only tokens-foreground --receipt cache/receipts/tokens-foreground.json
    deps: [cache/receipts/dataset.json, cache/receipts/masks.json]
    params:
      - configs/params.yaml: [backbone, precision, tokens]
    outs:
      - cache/receipts/tokens-foreground.json

  tokens-depth:
    cmd: pipeline precompute ${settings} --only tokens-depth --receipt cache/receipts/tokens-depth.json
    deps: [cache/receipts/dataset.json, cache/receipts/depth.json]
    params:
      - configs/params.yaml: [backbone, precision, tokens]
    outs:
      - cache/receipts/tokens-depth.json

  zero-shot:
    cmd: pipeline train ${settings} --stage zero-shot --out results/runs/zero-shot
    deps: [cache/receipts/dataset.json, cache/receipts/tokens-original.json]
    params:
      - configs/params.yaml: [prompts.prefix]
    outs:
      - results/runs/zero-shot

  prompts:
    cmd: pipeline train ${settings} --stage prompts --out results/runs/prompts
    # After the baseline, so that the last run, which `predict` and `report` take, is the whole model.
    deps: [cache/receipts/dataset.json, cache/receipts/tokens-original.json, results/runs/zero-shot]
    params:
      - configs/params.yaml: [seed, loss, score, prompts]
    outs:
      - results/runs/prompts

  fusion:
    cmd: pipeline train ${settings} --stage fusion --out results/runs/fusion
    deps: [results/runs/prompts, cache/receipts/tokens-foreground.json, cache/receipts/tokens-depth.json]
    params:
      - configs/params.yaml: [seed, views, fusion]
    outs:
      - results/runs/fusion

  debias:
    cmd: pipeline train ${settings} --stage debias --out results/runs/debias
    deps: [results/runs/fusion]
    params:
      - configs/params.yaml: [seed, debias]
    outs:
      - results/runs/debias

  evaluate:
    desc: Choose by the figures of val, and report those of test.
    matrix:
      split: [val, test]
      world: [closed, real]
    cmd: >-
      pipeline evaluate --run results/runs/debias --split ${item.split} --world ${item.world}
      --out results/metrics/${item.split}-${item.world}.json --curve results/curves/${item.split}-${item.world}.json
    deps: [results/runs/debias]
    metrics:
      - results/metrics/${item.split}-${item.world}.json
    outs:
      - results/curves/${item.split}-${item.world}.json

  report:
    cmd: >-
      pipeline report --out results/report.html
      --run results/runs/zero-shot --run results/runs/prompts --run results/runs/fusion --run results/runs/debias
    deps: [results/runs/zero-shot, results/runs/prompts, results/runs/fusion, results/runs/debias]
    outs:
      - results/report.html

plots:
  - seen against unseen accuracy, on validation:
      template: simple
      x: unseen
      y:
        results/curves/val-closed.json: seen
        results/curves/val-real.json: seen
  - training loss:
      template: simple
      x: epoch
      y:
        results/runs/prompts/history.json: loss
        results/runs/fusion/history.json: loss
        results/runs/debias/history.json: loss
