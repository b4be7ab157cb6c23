# dvc repro stages/hdaoe/dvc.yaml
vars:
  - settings: --config configs/params.yaml --config configs/experiments.yaml

stages:
  precompute:
    desc: Always runs, and computes only what the cache lacks.
    wdir: ../..
    cmd:
      - pipeline check ${settings} --quick --receipt cache/receipts/hdaoe-dataset.json
      - pipeline precompute ${settings} --views original --receipt cache/receipts/hdaoe-tokens.json
    always_changed: true
    outs:
      - cache/receipts/hdaoe-dataset.json: {cache: false}
      - cache/receipts/hdaoe-tokens.json: {cache: false}

  table:
    foreach: [worlds, losses, pairing]
    do:
      wdir: ../..
      cmd: pipeline experiment stages/hdaoe/tables.yaml ${item} ${settings} --views original --out results/hdaoe
      deps: [cache/receipts/hdaoe-dataset.json, cache/receipts/hdaoe-tokens.json]
      params:
        - configs/params.yaml:
        - configs/experiments.yaml:
        - stages/hdaoe/tables.yaml: [seeds, "tables.${item}"]
      outs:
        - results/hdaoe/${item}.json: {cache: false}
        - results/hdaoe/${item}.md: {cache: false}
        - results/hdaoe/${item}.tex: {cache: false}

  tau:
    wdir: ../..
    cmd: pipeline experiment stages/hdaoe/tables.yaml tau ${settings} --views original --out results/hdaoe
    deps: [cache/receipts/hdaoe-dataset.json, cache/receipts/hdaoe-tokens.json]
    params:
      - configs/params.yaml:
      - configs/experiments.yaml:
      - stages/hdaoe/tables.yaml: [seeds, tables.tau]
    outs:
      - results/hdaoe/tau.json: {cache: false}
      - results/hdaoe/tau.md: {cache: false}
      - results/hdaoe/tau.tex: {cache: false}
      - results/hdaoe/tau.svg: {cache: false}
