seeds: [0, 1, 2]

tables:
  worlds:
    title: Closed, real and open world (HDA-OE's Tables 2 and 3)
    worlds: [closed, real, open]
    rows:
      - {label: baseline embeddings, stage: hdaoe, set: {hdaoe.losses: [], hdaoe.pairing: none}}
      - {label: HDA-OE, stage: hdaoe}
      - {label: HDA-OE with the feasibility filter, stage: hdaoe, worlds: [open], protocol: {feasibility: true}}

  losses:
    title: Losses (HDA-OE's Table 4)
    set: {hdaoe.pairing: object}
    worlds: [closed]
    columns: [seen, unseen, hm, hm_fixed, auc, attr, obj]
    rows:
      - {label: base, stage: hdaoe, set: {hdaoe.losses: []}}
      - {label: + ea, stage: hdaoe, set: {hdaoe.losses: [attribute]}}
      - {label: + eo, stage: hdaoe, set: {hdaoe.losses: [object]}}
      - {label: + ec, stage: hdaoe, set: {hdaoe.losses: [pair]}}
      - {label: + ea + eo, stage: hdaoe, set: {hdaoe.losses: [attribute, object]}}
      - {label: + ea + eo + ec, stage: hdaoe}

  pairing:
    title: What a partner shares with its anchor (HDA-OE's Table 5)
    worlds: [closed]
    rows:
      - {label: none, stage: hdaoe, set: {hdaoe.pairing: none}}
      - {label: attribute, stage: hdaoe, set: {hdaoe.pairing: attribute}}
      - {label: object, stage: hdaoe, set: {hdaoe.pairing: object}}
      - {label: both, stage: hdaoe, set: {hdaoe.pairing: both}}
      - {label: "object, with label mixing", stage: hdaoe, set: {hdaoe.pairing: object, hdaoe.mixing: true}}

  tau:
    title: The temperature τ (HDA-OE's Fig. 3)
    worlds: [closed, open]
    sweep: {stage: hdaoe, setting: hdaoe.tau, values: [0.01, 0.05, 0.2, 1.0], log: true}
