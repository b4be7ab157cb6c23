seeds: [0, 1, 2]

tables:
  methods:
    title: Methods (SalientFusion's Table 2)
    against: three prompts
    rows:
      - {label: zero-shot, stage: zero-shot}
      - {label: CoOp, stage: coop}
      - {label: CSP, stage: csp}
      - {label: three prompts, stage: prompts}
      - {label: Troika without adapters, stage: troika}
      - {label: SalientFusion, stage: debias}
      - {label: closed-form, stage: closed-form}
      - {label: best, stage: best}

  # Fully trained prompts leave the fusion little to learn, so these tables hand over early (docs/results.md).
  views:
    title: Views, before DebiasAT (SalientFusion's Table 3)
    against: original
    set: {prompts.epochs: 3, fusion.lr: 5.0e-4}
    rows:
      - {label: original, stage: fusion, set: {views: [original]}}
      - {label: original + depth, stage: fusion, set: {views: [original, depth]}}
      - {label: original + foreground, stage: fusion, set: {views: [original, foreground]}}
      - {label: all three, stage: fusion, set: {views: [original, foreground, depth]}}

  debias:
    title: DebiasAT (SalientFusion's Table 4)
    against: without DebiasAT
    set: {prompts.epochs: 3, fusion.lr: 5.0e-4}
    rows:
      - {label: without DebiasAT, stage: fusion}
      - {label: with DebiasAT, stage: debias}

  residual:
    title: Eq. 8 as printed, and as a residual
    set: {prompts.epochs: 3, fusion.lr: 5.0e-4}
    rows:
      - {label: as printed, stage: fusion, set: {fusion.residual: false}}
      - {label: residual, stage: fusion, set: {fusion.residual: true}}

  alpha:
    title: The gate α (SalientFusion's Fig. 4)
    against: "0.7"
    set: {prompts.epochs: 3, fusion.lr: 5.0e-4, views: [original, foreground, depth]}
    sweep: {stage: fusion, setting: fusion.alpha, values: [0.0, 0.2, 0.4, 0.5, 0.7, 1.0]}
