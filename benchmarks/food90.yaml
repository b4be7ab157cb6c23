# The accuracy tables of docs/results.md that are not a paper's. Run one with `pipeline experiment`.
seeds: [0, 1, 2]

tables:
  tokens:
    title: "`fusion` on smaller tokens"
    columns: [auc]
    set: {prompts.seed: 0}
    rows:
      - {label: "14 × 14, float16", stage: fusion, set: {tokens: {grid: null, dtype: float16}}}
      - {label: "14 × 14, int8", stage: fusion, set: {tokens: {grid: null, dtype: int8}}}
      - {label: "4 × 4, float16", stage: fusion, set: {tokens: {grid: 4, dtype: float16}}}
      - {label: "4 × 4, int8", stage: fusion, set: {tokens: {grid: 4, dtype: int8}}}
      - {label: "2 × 2, int8", stage: fusion, set: {tokens: {grid: 2, dtype: int8}}}

  transductive:
    title: Adapting to the unlabelled test photos
    rows:
      - {label: best, stage: best}
      - {label: "best, transductive", stage: best, protocol: {transductive: true}}
