# The tables that the two papers print for UT-Zappos, MIT-States and C-GQA, with their figures.
seeds: [0, 1, 2]

tables:
  closed:
    title: The closed world (HDA-OE's Table 2)
    worlds: [closed]
    rows:
      - label: HDA-OE
        stage: hdaoe
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 38.4, hm: 54.0, seen: 63.4, unseen: 68.7}}
          cgqa: {closed: {auc: 6.8, hm: 21.1, seen: 38.8, unseen: 20.5}}
          mit-states: {closed: {auc: 10.9, hm: 26.0, seen: 39.5, unseen: 36.1}}

  open:
    title: The open world (HDA-OE's Table 3)
    worlds: [open]
    rows:
      - label: HDA-OE
        stage: hdaoe
        encoder: perhaps tuned
        printed:
          ut-zappos: {open: {auc: 28.9, hm: 45.7, seen: 60.8, unseen: 54.9}}
          cgqa: {open: {auc: 2.3, hm: 9.8, seen: 38.8, unseen: 7.2}}
          mit-states: {open: {auc: 8.1, hm: 22.0, seen: 40.2, unseen: 27.6}}

  losses:
    title: Losses (HDA-OE's Table 4)
    set: {hdaoe.pairing: object}
    worlds: [closed]
    columns: [seen, unseen, hm, auc, attr, obj]
    against: base
    rows:
      - label: base
        stage: hdaoe
        set: {hdaoe.losses: []}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 36.6, hm: 52.0, seen: 62.3, unseen: 67.9, attr: 47.7, obj: 74.9}}
      - label: + ea
        stage: hdaoe
        set: {hdaoe.losses: [attribute]}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 37.4, hm: 51.7, seen: 61.5, unseen: 70.8, attr: 50.7, obj: 77.0}}
      - label: + eo
        stage: hdaoe
        set: {hdaoe.losses: [object]}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 37.5, hm: 52.9, seen: 61.6, unseen: 69.9, attr: 50.2, obj: 76.7}}
      - label: + ec
        stage: hdaoe
        set: {hdaoe.losses: [pair]}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 37.6, hm: 52.3, seen: 61.7, unseen: 70.4, attr: 50.4, obj: 76.5}}
      - label: + ea + eo
        stage: hdaoe
        set: {hdaoe.losses: [attribute, object]}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 38.0, hm: 53.5, seen: 62.0, unseen: 69.8, attr: 49.8, obj: 76.7}}
      - label: + ea + eo + ec
        stage: hdaoe
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 38.4, hm: 54.0, seen: 63.4, unseen: 68.7, attr: 49.2, obj: 76.2}}

  pairing:
    title: What a partner shares with its anchor (HDA-OE's Table 5)
    worlds: [closed]
    against: M1, no partner
    rows:
      - label: M1, no partner
        stage: hdaoe
        set: {hdaoe.pairing: none}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 29.6, hm: 45.3, seen: 57.0, unseen: 63.2}}
      - label: M2, the attribute
        stage: hdaoe
        set: {hdaoe.pairing: attribute}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 28.3, hm: 44.7, seen: 54.4, unseen: 61.2}}
      - label: M3, the object
        stage: hdaoe
        set: {hdaoe.pairing: object}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 38.4, hm: 54.0, seen: 63.4, unseen: 68.7}}
      - label: M4, either
        stage: hdaoe
        set: {hdaoe.pairing: both}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 29.3, hm: 45.0, seen: 56.8, unseen: 60.1}}
      - label: M5, the object with label mixing
        stage: hdaoe
        set: {hdaoe.pairing: object, hdaoe.mixing: true}
        encoder: perhaps tuned
        printed:
          ut-zappos: {closed: {auc: 27.4, hm: 44.5, seen: 55.5, unseen: 58.0}}

  salientfusion:
    title: General compositions (SalientFusion's Table 5)
    worlds: [closed, open]
    twins: {ut-zappos: '^\d+'} # A file's name starts with its product's number, which all its colours share.
    rows:
      - label: zero-shot
        stage: zero-shot
        encoder: frozen
        printed:
          ut-zappos: {closed: {auc: 5.0, hm: 15.6, seen: 15.8, unseen: 49.1}}
          mit-states: {closed: {auc: 11.0, hm: 26.1, seen: 30.2, unseen: 46.0}}
      - label: CoOp
        stage: coop
        encoder: frozen
        printed:
          ut-zappos: {closed: {auc: 18.8, hm: 34.6, seen: 52.1, unseen: 49.3}}
          mit-states: {closed: {auc: 13.5, hm: 29.8, seen: 34.4, unseen: 47.6}}
      - label: CSP
        stage: csp
        encoder: frozen
        printed:
          ut-zappos: {closed: {auc: 33.0}}
      # Troika's own closed-world figures, with adapters. For UT-Zappos, SalientFusion's table has its open-world row.
      - label: Troika
        stage: troika
        encoder: tuned
        printed:
          ut-zappos: {closed: {auc: 41.7, hm: 54.6}}
          mit-states: {closed: {auc: 22.1, hm: 39.3}}
      - label: SalientFusion
        stage: debias
        encoder: tuned
        printed:
          ut-zappos: {closed: {auc: 38.1, hm: 51.6, seen: 66.9, unseen: 71.4}}
          mit-states: {closed: {auc: 22.2, hm: 39.4, seen: 50.5, unseen: 51.8}}
      - {label: SalientFusion before DebiasAT, stage: fusion}
      - {label: HDA-OE, stage: hdaoe}
      - {label: best, stage: best}
