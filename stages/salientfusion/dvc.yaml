# dvc repro stages/salientfusion/dvc.yaml
vars:
  - settings: --config configs/params.yaml --config configs/experiments.yaml

stages:
  precompute:
    desc: Always runs, and computes only what the cache lacks.
    wdir: ../..
    cmd:
      - pipeline check ${settings} --quick --receipt cache/receipts/salientfusion-dataset.json
      - pipeline precompute ${settings} --receipt cache/receipts/salientfusion-tokens.json
    always_changed: true
    outs:
      - cache/receipts/salientfusion-dataset.json: {cache: false}
      - cache/receipts/salientfusion-tokens.json: {cache: false}

  table:
    foreach: [methods, views, debias, residual]
    do:
      wdir: ../..
      cmd: pipeline experiment stages/salientfusion/tables.yaml ${item} ${settings} --out results/salientfusion
      deps: [cache/receipts/salientfusion-dataset.json, cache/receipts/salientfusion-tokens.json]
      params:
        - configs/params.yaml:
        - configs/experiments.yaml:
        - stages/salientfusion/tables.yaml: [seeds, "tables.${item}"]
      outs:
        - results/salientfusion/${item}.json: {cache: false}
        - results/salientfusion/${item}.md: {cache: false}
        - results/salientfusion/${item}.tex: {cache: false}

  alpha:
    wdir: ../..
    cmd: pipeline experiment stages/salientfusion/tables.yaml alpha ${settings} --out results/salientfusion
    deps: [cache/receipts/salientfusion-dataset.json, cache/receipts/salientfusion-tokens.json]
    params:
      - configs/params.yaml:
      - configs/experiments.yaml:
      - stages/salientfusion/tables.yaml: [seeds, tables.alpha]
    outs:
      - results/salientfusion/alpha.json: {cache: false}
      - results/salientfusion/alpha.md: {cache: false}
      - results/salientfusion/alpha.tex: {cache: false}
      - results/salientfusion/alpha.svg: {cache: false}
