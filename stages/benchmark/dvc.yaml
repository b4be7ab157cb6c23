# dvc repro stages/benchmark/dvc.yaml
vars:
  - settings: --config configs/benchmark.yaml

stages:
  precompute:
    desc: Always runs, and computes only what the cache lacks.
    wdir: ../..
    cmd:
      - pipeline check ${settings} --quick --receipt cache/receipts/benchmark-dataset.json
      - pipeline precompute ${settings} --receipt cache/receipts/benchmark-tokens.json
    always_changed: true
    outs:
      - cache/receipts/benchmark-dataset.json: {cache: false}
      - cache/receipts/benchmark-tokens.json: {cache: false}

  table:
    foreach: [closed, open, losses, pairing, salientfusion]
    do:
      wdir: ../..
      cmd: pipeline experiment stages/benchmark/tables.yaml ${item} ${settings} --out results/benchmark
      deps: [cache/receipts/benchmark-dataset.json, cache/receipts/benchmark-tokens.json]
      params:
        - configs/benchmark.yaml:
        - stages/benchmark/tables.yaml: [seeds, "tables.${item}"]
      outs:
        - results/benchmark/${item}.json: {cache: false}
        - results/benchmark/${item}.md: {cache: false}
        - results/benchmark/${item}.tex: {cache: false}
