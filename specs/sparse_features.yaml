# A hierarchy of sparse features, learned without labels (Behnke 2003, section 5.2.1 and table 5.1).
# Chosen here, where the book gives no numbers: the contrast filters, and the sums' gains between the first and last.
napc: 1
name: sparse_features
size: {height: 32, width: 32}
steps: 1

layers:
  - name: contrasts
    features:
      - {name: image, input: true} # ink 1, paper 0
      - name: excitatory # foreground and background, fine and coarse
        count: 4
        transfer: p_sat
        projections:
          surround:
            from: image
            weights:
              - ["3 * (gaussian(7, 0.6) - gaussian(7, 1.2))"]
              - ["3 * (gaussian(7, 1.2) - gaussian(7, 0.6))"]
              - ["3 * (gaussian(7, 1.2) - gaussian(7, 2.4))"]
              - ["3 * (gaussian(7, 2.4) - gaussian(7, 1.2))"]
      - {name: sum, projections: {smooth: {from: excitatory, weights: 0.5 * binomial(3)}}}

  - name: edges
    features:
      - &inhibitory {name: inhibitory, projections: {shrink: {from: below.sum, weights: mean}}}
      - &excitatory
        name: excitatory
        count: 8
        transfer: p_sat
        projections:
          specific: &specific {from: below.excitatory, window: 4, sign: positive, gain: {learn: 2}}
          unspecific: &unspecific {from: inhibitory, weights: -1, gain: {learn: 0}}
      - {name: sum, projections: {smooth: {from: excitatory, weights: 0.33 * binomial(3)}}}

  - name: lines
    features:
      - *inhibitory
      - {<<: *excitatory, count: 16}
      - {name: sum, projections: {smooth: {from: excitatory, weights: 0.22 * binomial(3)}}}

  - name: strokes
    features:
      - *inhibitory
      - {<<: *excitatory, count: 32}
      - {name: sum, projections: {smooth: {from: excitatory, weights: 0.14 * binomial(3)}}}

  - name: curves
    features:
      - *inhibitory
      - {<<: *excitatory, count: 64}
      - {name: sum, projections: {smooth: {from: excitatory, weights: 0.095 * binomial(3)}}}

  - name: digits
    features:
      - *inhibitory
      - <<: *excitatory
        count: 128
        projections:
          specific: {<<: *specific, window: 2} # the rim of a 4x4 window would read only the border
          unspecific: *unspecific
      - {name: sum, projections: {smooth: {from: excitatory, weights: 0.0625 * binomial(3)}}}

outputs:
  edges: edges.excitatory
  lines: lines.excitatory
  strokes: strokes.excitatory
  curves: curves.excitatory
  digits: digits.excitatory

train:
  rule: hebbian
  batch: 64
  updates: 5000
