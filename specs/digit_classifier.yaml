# The 1920-128-10 classifier on the upper four layers of sparse_features (Behnke 2003, section 5.4).
napc: 1
name: digit_classifier
size: {height: 32, width: 32}
steps: 1

layers:
  - {name: lines, scale: 4, features: [{name: lines, input: true, count: 16}]}
  - {name: strokes, features: [{name: strokes, input: true, count: 32}]}
  - {name: curves, features: [{name: curves, input: true, count: 64}]}
  - {name: digits, features: [{name: digits, input: true, count: 128}]}
  - name: top
    scale: global
    features:
      - name: hidden
        count: 128
        transfer: relu
        bias: learn
        projections:
          lines: {from: lines.lines}
          strokes: {from: strokes.strokes}
          curves: {from: curves.curves}
          digits: {from: digits.digits}
      - name: scores
        count: 10
        bias: learn
        projections:
          forward: {from: hidden}

outputs:
  scores: top.scores

train:
  loss: softmax_cross_entropy
  metric: error_rate
  rate: 0.003
  batch: 128
  updates: 6000
